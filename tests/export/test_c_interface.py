"""Exports as C programs meet them."""

import functools
import re
import shutil
from pathlib import Path

import numpy as np
import pytest
from onnx.helper import make_node

import tilewright as tw
from c_programs import STRICT, CProgram, Given, build, check
from export_cases import TABLE, altered, exported, model, truncated
from support import assert_close, onnx_model, random_array, run_onnxruntime
from tilewright import ops

BAD_ARGUMENT, NO_WEIGHTS, BAD_WEIGHTS, WRONG_PROCESSOR, NO_MEMORY, NO_THREADS = range(1, 7)
IDS, BIAS = np.array([3, -1, 0]), np.ones((3, 5), "float32")


@pytest.fixture(scope="module")
def program(tmp_path_factory):
    @functools.cache
    def program(name, shared=False):
        return CProgram(exported(name), tmp_path_factory.mktemp("programs"), shared=shared)

    return program


@pytest.fixture
def program_of(tmp_path):
    def program_of(source, **options):
        tw.export(source, tmp_path / "out", **options)
        return CProgram(tmp_path / "out", tmp_path)

    return program_of


@pytest.fixture
def run_main(tmp_path):
    """Runs the body of a `main` against some exports. `EXPECT` ends it on a condition that is false."""

    def run_main(names, body, before="", shared=False, runner=()):
        system = "pthread stdio stdlib string sys/resource sys/wait unistd".split()  # noqa: SIM905
        lines = ["#define _DEFAULT_SOURCE", *(f"#include <{name}.h>" for name in system)]
        lines += [f'#include "{name}.h"' for name in names]
        lines += ['#define EXPECT(c) if (!(c)) { fprintf(stderr, "not so: %s", #c); exit(1); }', before]
        lines += [f"int main(int argc, char** argv) {{ EXPECT(argc > 1); {body}\nreturn 0; }}\n"]
        path = build("\n".join(lines), map(exported, names), tmp_path / "main", shared=shared)
        return check([*runner, path, *(exported(name) / f"{name}.weights" for name in names)]).decode()

    return run_main


@pytest.mark.parametrize("shared", [False, True])
@pytest.mark.parametrize(("shape", "threads"), [((1, 8, 3, 3), 1), ((3, 8, 17, 5), 2), ((2, 8, 31, 67), 5)])
def test_one_export_serves_any_size_and_number_of_threads(program, rng, shape, threads, shared):
    feeds = {"x": random_array(rng, shape)}
    (y,) = program("net", shared).run(feeds, threads).outputs
    assert_close(y, run_onnxruntime(model("net"), feeds)[0])


def test_a_transformer_block_that_was_planned_for_one_thread(program_of, rng):
    x, w = tw.placeholder((tw.dim("n"), 3, tw.dim("t"), 19)), tw.constant(random_array(rng, (19, 19)) / 4)
    y = ops.softmax(ops.gelu(ops.dense(ops.attention(x, ops.transpose(ops.dense(x, w), [0, 1, 3, 2]), x), w)))
    program, reference = program_of(tw.Graph([x], y), threads=1), tw.build([x], y, "reference")
    for shape in [(1, 3, 1, 19), (2, 3, 67, 19)]:
        assert_close(program.run([data := random_array(rng, shape)], threads=7).outputs[0], reference(data))


@pytest.mark.parametrize("shared", [False, True])
def test_the_example_runs(tmp_path, shared):
    path = build((exported("net") / "example.c").read_text(), [exported("net")], tmp_path / "example", shared=shared)
    assert check([path], cwd=exported("net")) == b"output 0: 1 10 1 1\n"


@pytest.mark.parametrize("name", ["lookup", "sparse"])
def test_the_example_builds_as_its_comment_says(tmp_path, name):
    folder = shutil.copytree(exported(name), tmp_path / name)
    command = re.search(r"cc example\.c .*", (folder / "example.c").read_text())[0]
    assert check(["sh", "-c", command], cwd=folder).startswith(b"output 0: ")


def test_a_static_program(tmp_path):
    assert_close(CProgram(exported("lookup"), tmp_path, ["cc", "-static"]).run([IDS, BIAS]).outputs[0], TABLE[IDS] + 1)


def test_the_snippet_in_the_manual(tmp_path, rng):
    manual = (Path(__file__).parents[2] / "docs/export.md").read_text("utf-8")
    x, w = tw.placeholder((tw.dim("n"), 3, 224, 224)), tw.constant(random_array(rng, (1000, 3)))
    y = ops.dense(ops.batch_flatten(ops.global_avg_pool(x)), w)
    tw.export(tw.Graph([x], y), tmp_path / "out", name="resnet18")
    path = build(re.search("```c\n(.*?)```", manual, re.DOTALL)[1], [tmp_path / "out"], tmp_path / "main")
    assert check([path], cwd=tmp_path).startswith(b"1000 scores")


def test_the_example_has_sizes_that_the_model_takes(tmp_path, rng):
    x = tw.placeholder((tw.dim("n"), 1, tw.dim("h"), tw.dim("w")))
    tw.export(
        tw.Graph([x], ops.conv(x, tw.constant(random_array(rng, (2, 1, 3, 3))), dilation=20)), out := tmp_path / "o"
    )
    path = build((out / "example.c").read_text(), [out], tmp_path / "example")
    assert check([path], cwd=out) == b"output 0: 1 2 24 24\n"


def test_the_header_and_the_object_serve_cpp(tmp_path):
    source = '#include "net.h"\n#include "net.h"\nint main() { return net_message(NET_OK)[0] != \'n\'; }\n'
    check([build(source, [exported("net")], tmp_path / "main", ["g++"], flags=["-xc++", "-std=c++11", *STRICT[1:]])])


def test_the_object_has_five_names_and_needs_only_libc_and_pthreads():
    folder, functions = exported("net"), {f"net_{name}" for name in ("open", "run", "close", "message", "free")}
    assert set(check(["nm", "-gj", "--defined-only", folder / "net.o"]).decode().split()) == functions
    assert set(check(["nm", "-Dj", "--defined-only", folder / "libnet.so"]).decode().split()) == functions
    libc = check(["cc", "-print-file-name=libc.so.6"]).decode().strip()
    known = {name.partition("@")[0] for name in check(["nm", "-Dj", "--defined-only", libc]).decode().split()}
    needed = set(check(["nm", "-uj", folder / "net.o"]).decode().split())
    assert {name for name in needed - known if not name.startswith("pthread_")} == set()
    assert re.search(r"GNU_STACK.* RW ", check(["readelf", "-lW", folder / "libnet.so"]).decode())


def test_the_shared_library_asks_for_no_version_of_the_c_library():
    assert b"GLIBC" not in (exported("net") / "libnet.so").read_bytes()


ONES = """
static float ones[8 * 30 * 30];
#define RUN(name, model, y) { \\
  name##_tensor input = {ones, sizeof ones, 4, {1, 8, 30, 30}}, output = {y, 40, 0, {0}}; \\
  EXPECT(name##_run(model, &input, &output, NULL) == 0); }
static void fill(void) { for (int n = 0; n < 8 * 30 * 30; n++) ones[n] = 1; }
"""


@pytest.mark.parametrize("shared", [False, True])
def test_two_models_link_into_one_program(run_main, shared):
    body = """
    net_model* first; other_net_model* second; float y[2][10];
    fill();
    EXPECT(net_open(argv[1], 2, &first) == NET_OK && other_net_open(argv[2], 3, &second) == OTHER_NET_OK);
    for (int n = 0; n < 3; n++) {
      RUN(net, first, y[0]) RUN(other_net, second, y[1])
      usleep(20000); /* The workers fall asleep. */
    }
    for (int n = 0; n < 20; n++) printf("%.9g ", y[n / 10][n % 10]);
    """
    names, feeds = ["net", "other_net"], {"x": np.ones((1, 8, 30, 30), "float32")}
    want = np.concatenate([run_onnxruntime(model(name), feeds)[0].ravel() for name in names])
    assert_close(np.float32(run_main(names, body, ONES, shared).split()), want)


def test_threads_share_a_model_and_children_forked_meanwhile_run_it(run_main):
    before = """
    static net_model* model;
    static float want[10];
    static void* work(void* nothing) {
      for (int n = 0; n < 100; n++) { float y[10]; RUN(net, model, y) EXPECT(!memcmp(y, want, sizeof y)); }
      return nothing;
    }"""
    body = """
    pthread_t threads[4];
    fill();
    EXPECT(net_open(argv[1], 3, &model) == NET_OK);
    RUN(net, model, want)
    for (int n = 0; n < 4; n++) EXPECT(!pthread_create(&threads[n], NULL, work, NULL));
    for (int n = 0, status; n < 4; n++) {
      if (!fork()) { alarm(60); work(NULL); _exit(0); }
      EXPECT(wait(&status) > 0 && status == 0);
    }
    for (int n = 0; n < 4; n++) pthread_join(threads[n], NULL);
    net_close(model);
    """
    run_main(["net"], body, ONES + before)


def test_runs_and_failures_leak_nothing(run_main):
    body = """
    float x[64] = {0};
    size_t in_use[4];
    for (int round = 0; round < 4; round++) {
      for (int n = 0; n < 50; n++) {
        sparse_model* model;
        sparse_tensor input = {x, sizeof x, 2, {8, 8}}, out[3] = {{0}}, tight[3] = {{0}, {0}, {x, 0, 0, {0}}};
        x[n] = 1;
        EXPECT(sparse_open(argv[0], 1, &model) == SPARSE_BAD_WEIGHTS && !model);
        EXPECT(sparse_open(argv[1], 1, &model) == SPARSE_OK && sparse_run(model, &input, out, NULL) == SPARSE_OK);
        for (int k = 0; k < 3; k++) sparse_free(out[k].data);
        EXPECT(!n || (sparse_run(model, &input, tight, NULL) && !tight[0].data && !tight[1].data));
        sparse_close(model);
      }
      in_use[round] = mallinfo2().uordblks;
    }
    EXPECT(in_use[3] < in_use[2] + 1000);
    """
    run_main(["sparse"], body, "#include <malloc.h>", runner=["env", "GLIBC_TUNABLES=glibc.malloc.tcache_count=0"])


def test_null_arguments_and_unknown_codes(run_main):
    body = """
    net_model* model = NULL; net_tensor tensor = {0};
    EXPECT(net_open(NULL, 1, &model) == NET_BAD_ARGUMENT && net_open(argv[1], 1, NULL) == NET_BAD_ARGUMENT);
    EXPECT(net_run(NULL, &tensor, &tensor, NULL) == NET_BAD_ARGUMENT);
    net_close(NULL);
    net_free(NULL);
    EXPECT(net_open(argv[1], 1, &model) == NET_OK);
    EXPECT(net_run(model, NULL, &tensor, NULL) == NET_BAD_ARGUMENT);
    EXPECT(net_run(model, &tensor, NULL, NULL) == NET_BAD_ARGUMENT);
    printf("%s|%s|%s", net_message(NET_OK), net_message(-1), net_message(1 << 30));
    """
    assert run_main(["net"], body).split("|") == ["no error", *["that is no code of this model's"] * 2]


def test_threads_that_cannot_start_and_memory_that_is_not_there(run_main):
    body = """
    net_model *many, *one; float y[10];
    net_tensor input = {ones, sizeof ones, 4, {1, 8, 30, 30}}, output = {0};
    net_tensor huge = {ones, INT64_MAX, 4, {1, 8, 20000, 20000}};
    struct rlimit limit = {100 << 20, 100 << 20};
    fill();
    EXPECT(net_open(argv[1], 1024, &many) == NET_OK && net_open(argv[1], 1, &one) == NET_OK);
    EXPECT(!setrlimit(RLIMIT_AS, &limit));
    EXPECT(net_run(one, &huge, &output, NULL) == NET_NO_MEMORY && !output.data);
    RUN(net, one, y)
    EXPECT(net_run(many, &input, &output, NULL) == NET_NO_THREADS && !output.data);
    RUN(net, one, y)
    printf("%s|%s", net_message(NET_NO_MEMORY), net_message(NET_NO_THREADS));
    """
    assert re.fullmatch(r"out of memory; .*\|the threads cannot be started; .*", run_main(["net"], body, ONES))


@pytest.mark.parametrize("threads", [0, -1, 1025])
def test_a_bad_number_of_threads(program, threads):
    result = program("lookup").run([IDS, BIAS], threads)
    assert result.code == BAD_ARGUMENT
    assert "from 1 to 1024" in result.message


@pytest.mark.parametrize(
    ("ids", "bias", "message"),
    [
        (IDS[None], BIAS, "input 'ids' must have shape [n]"),
        (IDS, Given(BIAS, shape=(3, 5, 1)), "input 'bias' must have shape [n, 5]"),
        (IDS, BIAS[:, :4], "input 'bias' must have shape [n, 5]"),
        (IDS, BIAS[:2], "input 'bias' must have shape [n, 5]"),
        (Given(IDS, shape=(-3,)), Given(BIAS, shape=(-3, 5)), "input 'ids' must have shape [n]"),
        (Given(IDS, shape=(2**62,)), Given(BIAS, shape=(2**62, 5)), "input 'ids' must have shape [n]"),
        (IDS.astype("int32"), BIAS, "input 'ids' has too few bytes for int64[n]"),
        (IDS, Given(BIAS, bytes=59), "input 'bias' has too few bytes for float32[n, 5]"),
        (IDS, Given(BIAS, bytes=-1), "input 'bias' has too few bytes for float32[n, 5]"),
        (Given(IDS, is_null=True), BIAS, "the data of input 'ids' is null or misaligned"),
        (IDS, Given(BIAS, is_misaligned=True), "the data of input 'bias' is null or misaligned"),
    ],
)
def test_a_bad_input_is_named(program, ids, bias, message):
    result = program("lookup").run([ids, bias])
    assert (result.code > NO_THREADS, result.message) == (True, message)


@pytest.mark.parametrize("index", [11, -12, 2**62, -(2**63)])
def test_an_index_out_of_range(program, index):
    result = program("lookup").run([np.array([0, index, 1]), BIAS])
    assert result.code > NO_THREADS
    assert re.search("embed.*out of range", result.message)


def test_sizes_that_the_operators_refuse(program):
    result = program("net").run([np.ones((1, 8, 2, 9), "float32")])
    assert result.code > NO_THREADS
    assert re.search("'second'.*does not fit axis H", result.message)


def test_sizes_whose_product_overflows(program):
    result = program("net").run([Given(np.ones(1, "float32"), shape=(2**40, 8, 2**40, 2**40), bytes=2**63 - 1)])
    assert result.code == NO_MEMORY


@pytest.mark.parametrize(
    "damage",
    [
        truncated,
        lambda data: b"",
        lambda data: data[:-1],
        lambda data: data + b"\0",
        lambda data: altered(data, 0),
        lambda data: altered(data, len(data) - 1),
        lambda data: data[8:16] + data[:8] + data[16:],
        lambda data: (exported("other_net") / "other_net.weights").read_bytes(),
    ],
)
def test_damaged_weights_are_refused(program, tmp_path, damage):
    (path := tmp_path / "weights").write_bytes(damage(program("net").weights.read_bytes()))
    result = program("net").run([np.ones((1, 8, 3, 3), "float32")], weights=path)
    assert result.code == BAD_WEIGHTS
    assert "truncated, altered or another export's" in result.message


def test_missing_weights(program, tmp_path):
    result = program("lookup").run([IDS, BIAS], weights=tmp_path / "absent")
    assert result.code == NO_WEIGHTS
    assert "cannot be opened" in result.message
    assert program("lookup").run([IDS, BIAS], weights=tmp_path).code in (NO_WEIGHTS, BAD_WEIGHTS)


def test_outputs_go_to_the_callers_buffers(program):
    run = functools.partial(program("lookup").run, [IDS, BIAS])
    for room in (15, 16, 1000):
        assert_close(run(out=[np.full(room, 77, "float32")]).outputs[0], TABLE[IDS] + 1)
    result = run(out=[np.zeros(14, "float32")])
    assert (result.message, result.shapes) == ("output 'y' has too few bytes for float32[n, 5]", [(3, 5)])
    assert run(out=[Given(BIAS, is_misaligned=True)]).message == "the data of output 'y' is null or misaligned"


@pytest.mark.parametrize(("shape", "density"), [((7, 13), 0.3), ((300, 401), 0.9), ((3, 3), 0), ((0, 4), 1)])
def test_sizes_from_data(program, rng, shape, density):
    x = (rng.random(shape) < density).astype("float32")
    wants = [-x, places := np.array(np.nonzero(x)), np.array(np.nonzero(places))]
    for out in (None, [np.full_like(want, 77) for want in wants], [None, np.zeros(2 * x.size, "int64"), None]):
        result = program("sparse").run([x], out=out)
        assert result.counts == [wants[1].shape[1], wants[2].shape[1]]
        for got, want in zip(result.outputs, wants, strict=True):
            assert_close(got, want, 0)


def test_too_little_room_for_a_size_from_data_shows_how_much_it_takes(program):
    result = program("sparse").run([np.eye(3, dtype="float32")], out=[None, np.zeros(5, "int64"), None])
    assert result.message.startswith("output 'places' has too few bytes")
    assert result.shapes[1] == (2, 3)


def test_a_size_from_data_that_is_negative_or_vast(program_of):
    count = tw.placeholder((), "int64")
    program = program_of(
        tw.Graph([count], tw.compute([tw.size_from(count, "too few")], lambda i: tw.const(1, "float32")))
    )
    assert program.run([np.int64(3)]).outputs[0].tolist() == [1, 1, 1]
    assert program.run([np.int64(-1)]).message == "too few"
    assert program.run([np.int64(2**62)]).code == NO_MEMORY


def test_empty_tensors_need_no_data(program):
    assert program("net").run([Given(np.ones((0, 8, 5, 5), "float32"), is_null=True)]).shapes == [(0, 10, 1, 1)]
    assert program("lookup").run([IDS[:0], BIAS[:0]]).outputs[0].shape == (0, 5)


def test_scalars_and_outputs_that_are_inputs_or_constants(program_of):
    x, flag, odd = tw.placeholder((), "float64"), tw.placeholder((), "bool"), np.int8([1, -2, 3])
    outputs = {"a": ops.where(flag, x, ops.negative(x)), "b": x, "c": tw.constant(odd), "d": ops.logical_not(flag)}
    got = program_of(tw.Graph([x, flag], outputs)).run([np.float64(1.5), np.False_]).outputs
    for part, want in zip(got, [np.float64(-1.5), np.float64(1.5), odd, np.True_], strict=True):
        assert_close(part, want, 0)


def test_a_model_with_no_inputs(program_of, tmp_path):
    assert_close(program_of(tw.Graph([], ops.relu(tw.constant(TABLE)))).run([]).outputs[0], TABLE.clip(0), 0)
    path = build((tmp_path / "out/example.c").read_text(), [tmp_path / "out"], tmp_path / "example")
    assert check([path], cwd=tmp_path / "out") == b"output 0: 11 5\n"


def test_half_precision(program_of, rng):
    feeds = {"x": random_array(rng, (2, 8, 7, 9))}
    (y,) = program_of(model("net"), precision="float16").run(feeds).outputs
    assert_close(y, run_onnxruntime(model("net"), feeds)[0], 1e-2)


@pytest.mark.parametrize(
    "odd", ['a"b\\', "*/ #error /* */*/", "line\nbreak ??/\n", "入力 é\u202e", "%s %n $name ${x} \0"]
)
def test_odd_names_stay_text(tmp_path, odd):
    nodes = [make_node("Gather", [odd, "ids"], [f"{odd}y"], odd)]
    proto = onnx_model(nodes, {odd: (odd, 5), "ids": IDS}, [f"{odd}y"])
    (path := tmp_path / f"{odd}.onnx".replace("/", "").replace("\0", "")).write_bytes(proto.SerializeToString())
    tw.export(path, folder := path.with_suffix(".out"))
    program, shown = CProgram(folder, tmp_path), odd.replace("\0", "?")
    assert_close(program.run([TABLE, IDS]).outputs[0], TABLE[IDS], 0)
    assert f"input '{shown}' must have shape" in program.run([TABLE[0], IDS]).message
    check([build((folder / "example.c").read_text(), [folder], tmp_path / "example")], cwd=folder)
    assert_close(tw.load(folder).run({odd: TABLE, "ids": IDS})[f"{odd}y"], TABLE[IDS], 0)


def test_the_header_shows_names_in_any_script(tmp_path):
    x = tw.placeholder((3,), name="入力?")
    tw.export(tw.Graph([x], {"é": ops.relu(x)}), tmp_path / "out")
    assert "input 0: 入力?: float32[3]\n *     output 0: é: float32[3]" in (tmp_path / "out/model.h").read_text("utf-8")
