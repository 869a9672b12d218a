import re
from html.parser import HTMLParser
from pathlib import Path

import numpy as np
import onnx
import pytest
from onnx.helper import make_node

from support import onnx_model, random_array, small_network

PROFILE = "--profile --seconds 0 --threads 1 --json"


def work(figures):
    return [(row["flops"], row["bytes"]) for row in figures["kernels"]]


def test_a_row_has_its_nodes_its_template_and_the_plain_algorithms_flops(command):
    figures = command(f"bench net.onnx {PROFILE}")
    first, second, pool = (row for row in figures["kernels"] if row["flops"])
    assert first["nodes"] == ["node 'first' (Conv)", "node 1 (Relu)"]
    assert first["flops"] == 20 * 20 * 24 * (2 * 8 * 9 + 1)
    assert second["flops"] == 18 * 18 * 10 * 2 * 24 * 9
    assert (pool["flops"], pool["bytes"]) == (10 * (18 * 18 + 1), 4 * 10 * (18 * 18 + 1))
    assert "/conv2d/" in first["template"]
    assert first["config"]
    assert first["gflop_s"] == pytest.approx(first["flops"] / first["ms"] / 1e6)
    assert first["share_of_peak_flops"] == pytest.approx(first["gflop_s"] / figures["peaks"]["gflop_s"])
    assert pool["share_of_peak_bandwidth"] == pytest.approx(pool["gb_s"] / figures["peaks"]["gb_s"])


@pytest.mark.parametrize(("precision", "weight_bytes"), [("float32", 4), ("float16", 2)])
def test_work_is_counted_at_the_runs_sizes_and_as_stored(command, rng, precision, weight_bytes):
    nodes, weights = [make_node("MatMul", ["x", "w"], ["y"])], {"w": random_array(rng, (32, 64))}
    onnx.save(onnx_model(nodes, {"x": ("rows", 32)}, weights=weights), "dense.onnx")
    np.save("x.npy", random_array(rng, (7, 32)))
    figures = command(f"bench dense.onnx x.npy --precision {precision} -t cpu:x86-64 {PROFILE}")
    assert work(figures) == [(2 * 7 * 32 * 64, 4 * 7 * (32 + 64) + weight_bytes * 32 * 64)]
    assert figures["kernels"][0]["shape"] == [7, 64]


def test_a_table_counts_only_for_the_rows_that_are_read(command, rng):
    nodes, weights = [make_node("Gather", ["table", "x"], ["y"])], {"table": random_array(rng, (1000, 16))}
    onnx.save(onnx_model(nodes, {"x": np.zeros(3, np.int64)}, weights=weights), "lookup.onnx")
    assert command(f"bench lookup.onnx {PROFILE}")["kernels"][0]["bytes"] == 8 * 3 + 2 * 4 * 3 * 16


def test_sizes_from_data_are_counted(command):
    nodes = [make_node("NonZero", ["x"], ["at"]), make_node("Cast", ["at"], ["f"], to=1)]
    onnx.save(onnx_model([*nodes, make_node("Sqrt", ["f"], ["y"])], {"x": (9,)}), "found.onnx")
    np.save("x.npy", np.float32([0, 1, 0, 1, 1, 0, 0, 1, 0]))
    assert command(f"bench found.onnx x.npy {PROFILE}")["kernels"][-1]["shape"] in ([1, 4], [4, 1])
    assert command("inspect found.onnx x.npy --verify --json")["fault"] is None


def test_the_terminal_gets_a_line_for_each_kernel_and_the_totals(command):
    text = command("bench net.onnx --profile --seconds 0")
    assert re.search(r"^ ?\d .*%.*/conv2d/.* first \(Conv\), node 1 \(Relu\) +\w+=", text, re.MULTILINE)
    assert re.search(r"100\.0% .* all", text)
    assert "Winograd" in text


def test_a_narrow_terminal_gets_the_long_columns_under_each_row(command, monkeypatch):
    monkeypatch.setenv("FORCE_COLOR", "1")
    monkeypatch.setenv("COLUMNS", "64")
    lines = re.sub(r"\x1b\[\d*m", "", command("inspect net.onnx")).splitlines()
    assert max(map(len, lines)) <= 64
    assert any(line.startswith("   ") and "first (Conv), node 1 (Relu)" in line for line in lines)


class Page(HTMLParser):
    def __init__(self, path):
        super().__init__()
        self.tags, self.text = [], ""
        self.feed(Path(path).read_text("utf-8"))

    def handle_starttag(self, tag, attrs):
        self.tags.append((tag, dict(attrs)))

    def handle_data(self, data):
        self.text += data


def test_the_page_stands_alone_and_keeps_names_as_text(command):
    name, model = '</title><script>é</script><img src="x">&amp;{0}', small_network()
    model.graph.node[0].name = model.graph.node[0].input[0] = model.graph.input[0].name = name
    onnx.save(model, "<b>.onnx")
    rows = command("bench <b>.onnx --html page.html --seconds 0 --json")["kernels"]
    page = Page("page.html")
    assert not {tag for tag, _ in page.tags} & {"script", "img", "b", "link", "iframe"}
    assert page.text.count(name) >= 3  # The input, the point and the row.
    assert "<b>.onnx" in page.text
    links = {attrs["href"] for _, attrs in page.tags if "href" in attrs}
    assert links == {f"#k{row['number']}" for row in rows if row["flops"]}
    assert links <= {f"#{attrs['id']}" for _, attrs in page.tags if "id" in attrs}


@pytest.mark.parametrize("outputs", [["y"], ["x"]])
def test_a_model_with_no_arithmetic_has_a_page(command, outputs):
    onnx.save(onnx_model([make_node("Transpose", ["x"], ["y"])], {"x": (0, 3)}, outputs), "idle.onnx")
    assert "0.0" in command("bench idle.onnx --profile --html page.html --seconds 0")
    assert "svg" in dict(Page("page.html").tags)


@pytest.mark.parametrize(
    ("line", "message"),
    [
        ("bench net.onnx --html net.onnx", "must end in .html"),
        ("bench net.onnx --html absent/page.html", "does not exist"),
        ("bench net.onnx --profile -t reference", "has no kernels"),
        ("bench net.onnx --tolerance 1", "is for --compare"),
        ("bench . --compare", "need the ONNX file"),
        ("inspect .", "inspect the ONNX file"),
        ("inspect absent.onnx", "No such file"),
        ("inspect net.onnx x.npy", "are for --verify"),
        ("inspect net.onnx -k 99", "no kernel is '99'"),
    ],
)
def test_a_mistake_is_named(command, line, message):
    assert message in command(line, fails=True)[1]
