"""Sequences and optionals, inside a graph and among a model's inputs and outputs. ONNX Runtime is the oracle."""

import itertools

import numpy as np
import onnx.parser
import onnxruntime
import pytest
from click.testing import CliRunner

import tilewright as tw
from support import assert_close, pick, random_array, run_onnxruntime
from tilewright.compiler.models import compile_afresh
from tilewright.runtime.options import Options
from tilewright.runtime.plan import Append, Phase, ReadSize, Reserve, Swap, While, walk
from tilewright.tools.cli import command


def parsed(text, opset=18):
    return onnx.parser.parse_model(f'<ir_version: 9, opset_import: ["": {opset}, "local": 1]> model {text}')


def assert_same(got, want, name):
    if want is None:
        assert got is None, name
    elif isinstance(want, list):
        assert isinstance(got, list), name
        assert len(got) == len(want), name
        for element, wanted in zip(got, want, strict=True):
            assert_close(element, wanted, message=name)
    else:
        assert_close(got, want, message=name)


def checked(model, target, *runs):
    """Compile once, and compare each run with ONNX Runtime's."""
    ours = tw.compile(model, target)
    for feeds in runs:
        results = ours.run(feeds)
        assert [*results] == [info.name for info in model.graph.output]
        for (name, got), want in zip(results.items(), run_onnxruntime(model, feeds), strict=True):
            assert_same(got, want, name)
    return ours


def plan_of(model):
    """Compiling in this way fails if the model would need a second compile for some run."""
    return compile_afresh(model, Options("cpu", 1, None), None, None).plan


STATIC = parsed("""(float[n, 7] x) => (float[n, ?] y, int64 count) <int64 three = {3}, int64 last = {-1}> {
    parts = SplitToSequence <axis = 1> (x, three)
    tail = SequenceAt(parts, last)
    fewer = SequenceErase(parts)
    negated = Neg(tail)
    same = Identity(fewer)
    more = SequenceInsert(same, negated, last)
    y = ConcatFromSequence <axis = -1> (more)
    count = SequenceLength(more)
}""")


def test_a_list_of_static_length_leaves_one_kernel_for_its_tensors(target, rng):
    checked(STATIC, target, {"x": random_array(rng, (5, 7))})
    plan = plan_of(STATIC)
    assert len(plan.launches) <= 3
    assert not any(isinstance(statement, ReadSize) for statement in plan.statements)


OPEN = parsed("""(float[a, n, 3] x, int64 at, int64[k] lengths, int64 size)
    => (float[a, 3] row, float[a, 3, n] stack, float[a, ?, 3] chunk, float[a, ?, 3] piece, float[a, ?, 3] edited,
        float[?, 1, 3] tall, int64 count, seq(float[?, ?, ?]) chunks) <int64 last = {-1}> {
    rows = SplitToSequence <axis = 1, keepdims = 0> (x)
    row = SequenceAt(rows, at)
    stack = ConcatFromSequence <axis = 2, new_axis = 1> (rows)
    slices = SplitToSequence <axis = 1> (x)
    shorter = SequenceErase(slices, at)
    tall = ConcatFromSequence <axis = 0> (shorter)
    chunks = SplitToSequence <axis = -2> (x, size)
    chunk = SequenceAt(chunks, last)
    count = SequenceLength(chunks)
    pieces = SplitToSequence <axis = 1> (x, lengths)
    piece = SequenceAt(pieces, at)
    longer = SequenceInsert(pieces, chunk, at)
    edited = ConcatFromSequence <axis = 1> (longer)
}""")


def open_feeds(rng, lengths, at, size, batch=2):
    x = random_array(rng, (batch, sum(lengths), 3))
    return {"x": x, "at": np.array(at), "lengths": np.array(lengths), "size": np.array(size)}


def test_lengths_and_positions_may_come_from_data(target, rng):
    cases = [([2, 0, 4, 1], 2, 3), ([5], -1, 9, 1), ([1] * 70 + [3], -71, 1, 3)]
    model = checked(OPEN, target, *(open_feeds(rng, *case) for case in cases))
    good = open_feeds(rng, [2, 3], 0, 2)
    for change, message in [
        ({"at": np.array(2)}, "position is out of range"),
        ({"at": np.array(-6)}, "position is out of range"),
        ({"size": np.array(0)}, "must be positive"),
        ({"lengths": np.array([2, 2])}, "must add up to the size of axis 1"),
        ({"lengths": np.array([6, -1])}, "must not be negative"),
    ]:
        with pytest.raises(tw.Error, match=message):
            model.run(good | change)


APPENDING = parsed("""(float[n, b, 5] x, float[b, 5] start) => (float[?, b, 5] states, float[?, b, 5] prefixes)
    <bool yes = {1}, int64 last = {-1}, int64[1] zero = {0}, float bar = {0.0}> {
    steps = SplitToSequence <keepdims = 0> (x)
    count = SequenceLength(steps)
    first = SequenceConstruct(start)
    none = SequenceEmpty()
    all, some = Loop(count, yes, first, none) <body = step (int64 i, bool on, seq(float[]) so_far, seq(float[]) kept)
        => (bool again, seq(float[]) longer, seq(float[]) maybe_longer) {
        again = Identity(on)
        item = SequenceAt(steps, i)
        previous = SequenceAt(so_far, last)
        sum = Add(item, previous)
        state = Tanh(sum)
        longer = SequenceInsert(so_far, state)
        total = ReduceSum <keepdims = 0> (item)
        is_kept = Greater(total, bar)
        maybe_longer = If(is_kept) <
            then_branch = keep () => (seq(float[]) with_it) {
                end = Unsqueeze(i, zero)
                prefix = Slice(x, zero, end)
                with_it = SequenceInsert(kept, prefix)
            },
            else_branch = skip () => (seq(float[]) without) { without = Identity(kept) }>
    }>
    states = ConcatFromSequence <axis = 0, new_axis = 1> (all)
    ended = SequenceInsert(some, x)
    prefixes = ConcatFromSequence <axis = 0> (ended)
}""")


def test_a_loop_appends_to_a_list_and_reads_from_it(target, rng):
    shapes = (7, 2, 5), (0, 3, 5), (40, 1, 5)
    checked(APPENDING, target, *({"x": random_array(rng, s), "start": random_array(rng, s[1:])} for s in shapes))


NESTED = parsed("""(int64[n] counts, float[n, 3] x) => (float[?, 3] y) <bool yes = {1}> {
    rows = Size(counts)
    none = SequenceEmpty()
    all = Loop(rows, yes, none) <body = outer (int64 i, bool on, seq(float[]) before)
        => (bool again, seq(float[]) after) {
        again = Identity(on)
        count = Gather(counts, i)
        row = Gather(x, i)
        after = Loop(count, yes, before) <body = inner (int64 j, bool go, seq(float[]) old)
            => (bool more, seq(float[]) new) {
            more = Identity(go)
            length = SequenceLength(old)
            shift = Cast <to = 1> (length)
            moved = Add(row, shift)
            new = SequenceInsert(old, moved)
        }>
    }>
    y = ConcatFromSequence <axis = 0, new_axis = 1> (all)
}""")


def test_nested_loops_append_to_one_list(target, rng):
    runs = ([2, 0, 3], [0, 1])
    checked(NESTED, target, *({"counts": np.array(n), "x": random_array(rng, (len(n), 3))} for n in runs))


@pytest.mark.parametrize(("model", "carried_lists"), [(APPENDING, 3), (NESTED, 2)], ids=["reading", "nested"])
def test_a_loop_does_not_copy_the_list_that_it_appends_to(model, carried_lists):
    """Each list's buffer is appended to, and the loop reserves no memory that grows with the list."""

    inside = [(x, around) for x, around in walk(plan_of(model).body) if any(isinstance(a, While) for a in around)]
    appends = [(x, around) for x, around in inside if isinstance(x, Append)]
    assert len(appends) == carried_lists
    assert not any(isinstance(x, Swap) for x, _ in inside)
    for append, around in appends:
        in_loop = [x for x, _ in walk(around[-1].body)]
        lengths = append.offset.uses - append.bytes.uses
        assert lengths
        assert not any(lengths & x.bytes.uses for x in in_loop if isinstance(x, Reserve))
        assert not any(lengths & x.arena_bytes.uses for x in in_loop if isinstance(x, Phase))


REPEAT_INTERLEAVE = parsed("""(float[2, n] x, int64[n] repeats) => (float[2, ?] y)
    <bool yes = {1}, int64[1] two = {2}> {
    count = Shape(repeats)
    ones = ConstantOfShape <value = int64[1] {1}> (count)
    columns = SplitToSequence <axis = 1> (x, ones)
    counts = SplitToSequence(repeats, ones)
    none = SequenceEmpty()
    all = Loop(count, yes, none) <body = step (int64 i, bool on, seq(float[]) old) => (bool go, seq(float[]) new) {
        go = Identity(on)
        column = SequenceAt(columns, i)
        width = SequenceAt(counts, i)
        shape = Concat <axis = 0> (two, width)
        copies = Expand(column, shape)
        new = SequenceInsert(old, copies)
    }>
    y = ConcatFromSequence <axis = 1> (all)
}""")


def test_one_compile_repeats_columns_as_pytorch_exports_it(rng):
    assert any(isinstance(statement, While) for statement in plan_of(REPEAT_INTERLEAVE).statements)
    checked(REPEAT_INTERLEAVE, "reference", {"x": random_array(rng, (2, 4)), "repeats": np.array([2, 0, 1, 3])})


QUEUE = parsed("""(float[n] x, float[2, 3] m, int64 steps) => (float[?] y, float[2, 3] z, seq(float[?]) queue)
    <bool yes = {1}, int64 zero = {0}, int64 one = {1}> {
    pair = SequenceConstruct(x, m)
    start = SplitToSequence(x, one)
    after, queue = Loop(steps, yes, pair, start)
        <body = step (int64 i, bool on, seq(float[]) state, seq(float[]) waiting)
        => (bool again, seq(float[]) next_state, seq(float[]) next_waiting) {
        again = Identity(on)
        vector = SequenceAt(state, zero)
        matrix = SequenceAt(state, one)
        negated = Neg(matrix)
        head = SequenceAt(waiting, zero)
        grown = Concat <axis = 0> (vector, head)
        next_state = SequenceConstruct(grown, negated)
        rest = SequenceErase(waiting, zero)
        doubled = Concat <axis = 0> (head, head)
        next_waiting = SequenceInsert(rest, doubled)
    }>
    y = SequenceAt(after, zero)
    z = SequenceAt(after, one)
}""")


def test_a_loop_carries_a_queue_and_a_list_of_mixed_ranks(target, rng):
    m = random_array(rng, (2, 3))
    checked(QUEUE, target, *({"x": random_array(rng, n), "m": m, "steps": np.array(k)} for n, k in [(3, 5), (1, 0)]))


def random_program(rng):
    """Edits to a list of matrices, within branches and loops. No list is ever shorter than two."""
    numbers = itertools.count()
    kind = "seq(float[])"

    def step(lines, call):
        name = f"t{next(numbers)}"
        lines.append(f"{name} = {call}")
        return name

    def position():
        return pick(rng, "zero", "one", "last", "at")

    def element(lines, items):
        source = pick(rng, "x", "row", None, None) or step(lines, f"SequenceAt({items}, {position()})")
        return step(lines, f"Cos({source})")

    def insert(lines, items, depth):
        return step(lines, f"SequenceInsert({items}, {element(lines, items)}{pick(rng, '', '', ', ' + position())})")

    def replace(lines, items, depth):
        return step(lines, f"SequenceErase({insert(lines, items, depth)}{pick(rng, '', ', ' + position())})")

    def recut(lines, items, depth):
        joined = step(lines, f"ConcatFromSequence <axis = 0> ({items})")
        return insert(lines, step(lines, f"SplitToSequence({joined}{pick(rng, '', ', two')})"), depth)

    def subgraph(items, depth):
        lines = []
        result = step(lines, f"Identity({fill(lines, items, depth - 1, rng.integers(3))})")
        return result, " ".join(lines)

    def branch(lines, items, depth):
        total = step(lines, f"ReduceSum <keepdims = 0> ({element(lines, items)})")
        condition = pick(rng, "flag", step(lines, f"Less({total}, bar)"))
        arms = (subgraph(items, depth) for _ in range(2))
        then, otherwise = (f"arm () => ({kind} {result}) {{ {text} }}" for result, text in arms)
        return step(lines, f"If({condition}) <then_branch = {then}, else_branch = {otherwise}>")

    def loop(lines, items, depth):
        name = f"t{next(numbers)}"
        result, text = subgraph(name, depth)
        head = f"body (int64 {name}i, bool {name}on, {kind} {name}) => (bool {name}go, {kind} {result})"
        body = f"{head} {{ {name}go = Identity({name}on) {text} }}"
        return step(lines, f"Loop({pick(rng, 'steps', 'steps', 'two')}, yes, {items}) <body = {body}>")

    def fill(lines, items, depth, count):
        for _ in range(count):
            items = pick(rng, insert, insert, replace, recut, *[branch, loop] * depth)(lines, items, depth)
        return items

    lines = []
    start = step(lines, pick(rng, "SequenceConstruct(row, row)", "SequenceConstruct(x, row)", "SplitToSequence(x)"))
    end = fill(lines, start, 2, 2)
    return parsed(f"""(float[n, 3] x, float[1, 3] row, int64 at, int64 steps, bool flag) => ({kind} all, float[?, 3] y)
        <int64 zero = {{0}}, int64 one = {{1}}, int64 two = {{2}}, int64 last = {{-1}}, bool yes = {{1}},
         float bar = {{2.1}}> {{ {" ".join(lines)} all = Identity({end}) y = ConcatFromSequence <axis = 0> (all) }}""")


@pytest.mark.seeds(1, 40)
def test_random_edits_to_a_list(target, seed):
    rng = np.random.default_rng(seed)
    runs = [
        {"x": random_array(rng, (rows, 3)), "row": random_array(rng, (1, 3))}
        | {"at": np.array(at), "steps": np.array(steps), "flag": np.array(flag)}
        for rows, at, steps, flag in [(3, 1, 3, True), (2, -2, 0, False), (5, 0, 2, False)]
    ]
    checked(random_program(rng), target, *runs)


INTERFACE = parsed("""(seq(float[?, ?]) images, seq(float[]) gains, optional(float[n]) bias, float[n] x)
    => (seq(float[?, ?]) scaled, seq(int64[2]) shapes, float[n] y, optional(float[n]) same, float[?, ?] joined) {
    scaled, shapes = SequenceMap(images, gains) <body = each (float[?, ?] image, float[?] gain)
        => (float[?, ?] a, int64[2] b) {
        a = Mul(image, gain)
        b = Shape(image)
    }>
    has_bias = OptionalHasElement(bias)
    y = If(has_bias) <
        then_branch = biased () => (float[n] sum) { given = OptionalGetElement(bias) sum = Add(x, given) },
        else_branch = plain () => (float[n] negated) { negated = Neg(x) }>
    same = Identity(bias)
    joined = ConcatFromSequence <axis = 1> (images)
}""")


def test_a_model_takes_and_gives_lists_and_none(target, rng):
    def feeds(widths, **more):
        images = [random_array(rng, (3, width)) for width in widths]
        return {"images": images, "gains": [random_array(rng, 1) for _ in widths], "x": random_array(rng, 5)} | more

    runs = feeds([2, 0, 5], bias=random_array(rng, 5)), feeds([4], bias=None), feeds([1, 1])
    model = checked(INTERFACE, target, *runs)
    assert [*map(str, model.inputs)][::2] == ["images: list of float32", "bias: optional float32[n]"]
    image = random_array(rng, (3, 2))
    for change, message in [
        ({"images": image}, "must be a list of arrays, not ndarray"),
        ({"images": [image.astype("float64")] * 2}, "input 'images' must be float32"),
        ({"images": [image[None]] * 2}, "must have 2 axes, got 3"),
        ({"images": [image, image[0]]}, "rank|one shape"),
        ({"images": [image, image.T]}, "must have one shape except on axis 1"),
        ({"images": [image]}, "its sequences must have one length"),
        ({"extra": image}, "no input 'extra'"),
    ]:
        with pytest.raises(tw.Error, match=message):
            model.run(feeds([2, 2]) | change)


def test_a_session_describes_and_runs_containers_as_onnx_runtime_does(rng):
    ours = tw.InferenceSession(INTERFACE.SerializeToString(), target="reference")
    theirs = onnxruntime.InferenceSession(INTERFACE.SerializeToString())
    for call in ("get_inputs", "get_outputs"):
        assert [x[:2] for x in getattr(ours, call)()] == [(x.name, x.type) for x in getattr(theirs, call)()]
    feeds = {"images": [random_array(rng, (2, 3))], "gains": [random_array(rng, 1)], "x": random_array(rng, 2)}
    for got, want in zip(ours.run(None, feeds), theirs.run(None, feeds), strict=True):
        assert_same(got, want, "")


def test_the_run_command_shows_a_sequence_as_its_tensors(tmp_path):
    onnx.save(parsed("(float[n] x) => (seq(float[1]) y) { y = SplitToSequence(x) }"), tmp_path / "model.onnx")
    np.save(tmp_path / "x.npy", np.ones(3, "float32"))
    arguments = ["run", str(tmp_path / "model.onnx"), str(tmp_path / "x.npy"), "-o", str(tmp_path / "y.npz")]
    assert CliRunner().invoke(command, [*arguments, "--target", "reference"]).exit_code == 0
    assert np.load(tmp_path / "y.npz")["y (table)"].tolist() == [[0, 1, 1], [1, 1, 1], [2, 1, 1]]


def test_a_piece_size_that_turns_out_zero_fails_the_run():
    model = parsed("""(float[n] x) => (float[?] y) <int64 two = {2}> {
        size = Size(x)
        half = Div(size, two)
        halves = SplitToSequence(x, half)
        y = ConcatFromSequence <axis = 0> (halves)
    }""")
    compiled = checked(model, "reference", {"x": np.arange(5, dtype="float32")})
    with pytest.raises(tw.Error, match="the size of its pieces must be positive"):
        compiled.run({"x": np.ones(1, "float32")})


MAYBE = parsed("""(float[n] x, bool wanted) => (bool has, float[n] y) {
    maybe = If(wanted) <
        then_branch = some () => (optional(float[n]) a) { negated = Neg(x) a = Optional(negated) },
        else_branch = none () => (optional(float[n]) b) { b = Optional <type = float[n]> () }>
    has = OptionalHasElement(maybe)
    y = OptionalGetElement(maybe)
}""")


def test_reading_an_absent_optional_fails_the_run(target, rng):
    x = random_array(rng, 5)
    model = checked(MAYBE, target, {"x": x, "wanted": np.array(True)})
    with pytest.raises(tw.Error, match=r"\(OptionalGetElement\) has no value"):
        model.run({"x": x, "wanted": np.array(False)})


@pytest.mark.parametrize(
    ("nodes", "message"),
    [
        ("y = Relu(list)", "its input 0 must be a tensor, not a sequence"),
        ("y = SequenceLength(x)", "its input 0 must be a sequence, not a tensor"),
        ("y = SequenceAt(list, two)", "the position 2 is out of range for a sequence of length 2"),
        ("y = SequenceInsert(list, two)", "must have one type, not float32 and int64"),
        ("none = SequenceEmpty() y = ConcatFromSequence <axis = 0> (none)", "the sequence is empty"),
        ("none = SequenceEmpty() y = SequenceErase(none)", "the sequence is empty"),
    ],
)
def test_a_misused_sequence_is_refused(nodes, message):
    with pytest.raises(tw.Error, match=message):
        tw.compile(
            parsed(f"(float[3] x) => (float[3] y) <int64 two = {{2}}> {{ list = SequenceConstruct(x, x) {nodes} }}")
        )


BATCHED_SCAN = parsed(
    """(int64[b] lengths, float[b, 3] start, float[b, t, 3] x, float[b, t, 3] z)
    => (float[b, 3] end, float[b, t, 3] y) {
    end, y = Scan(lengths, start, x, z) <num_scan_inputs = 2, directions = [0, 1],
        body = step (float[3] state, float[3] forward, float[3] backward) => (float[3] next, float[3] row) {
        sum = Add(state, forward)
        next = Mul(sum, backward)
        row = Neg(next)
    }>
}""",
    opset=8,
)


def test_the_scan_of_opset_8_takes_a_length_for_each_item(target, rng):
    x, z = random_array(rng, (2, 3, 5, 3))
    checked(BATCHED_SCAN, target, {"lengths": np.array([5, 1, 3]), "start": random_array(rng, (3, 3)), "x": x, "z": z})


WIDENING = parsed("""(float[n] x, int64 steps) => (float[] y, float[?, n] rows) <bool yes = {1}, float zero = {0.0}> {
    y, rows = Loop(steps, yes, zero) <body = step (int64 i, bool on, float[] sum)
        => (bool go, float[n] next, float[n] row) {
        go = Identity(on)
        number = Cast <to = 1> (i)
        row = Mul(x, number)
        next = Add(sum, row)
    }>
}""")


def test_a_rank_that_only_the_first_iteration_changes_allows_any_count(target, rng):
    """Written out in full, 12,000 iterations would pass the limit on unrolling."""
    x = random_array(rng, 3)
    model = tw.compile(WIDENING, target)
    for steps in (0, 1, 12_000 if target == "cpu" else 5):
        y, rows = model.run({"x": x, "steps": np.array(steps)}).values()
        assert_close(rows, np.arange(steps, dtype="float32")[:, None] * x)
        assert_close(y, rows.sum(0) if steps else np.zeros((), "float32"))


def test_a_function_takes_a_graph_as_an_attribute(rng):
    model = parsed("""(float[n] x, bool flag) => (float[n] y) {
        y = local.Either <chosen = negate () => (float[n] a) { a = Neg(x) }> (flag, x)
    }
    <domain: "local", opset_import: ["": 18]> Either <chosen> (condition, value) => (result) {
        result = If(condition) <then_branch: graph = @chosen, else_branch = other () => (float[n] b) { b = Abs(value) }>
    }""")
    x = random_array(rng, 5)
    compiled = tw.compile(model, "reference")
    for flag, want in [(True, -x), (False, abs(x))]:
        assert_close(compiled.run({"x": x, "flag": np.array(flag)})["y"], want)
