import numpy as np
import pytest

import tilewright as tw
from tilewright import testing


@pytest.fixture(autouse=True)
def strict_c99(monkeypatch):
    monkeypatch.setenv("CC", "cc -pedantic-errors -Wall -Wno-unused -Werror")


@pytest.mark.parametrize("case", testing.cases("c99", samples=3, strict=True), ids=str)
def test_conformance(case):
    case.run()


@pytest.fixture
def lookup():
    table, ids = np.arange(15, dtype="float32").reshape(5, 3), tw.placeholder((tw.dim("n"),), "int64", "ids")
    return tw.Graph([ids], {"rows": tw.ops.take(tw.constant(table), ids)})


def test_an_export_is_source_that_is_built_where_it_is_loaded(lookup, tmp_path, monkeypatch):
    with monkeypatch.context() as elsewhere:
        elsewhere.setenv("CC", "no-such-compiler")
        tw.export(lookup, tmp_path / "out", "c99")
    assert "void kernel0" in (tmp_path / "out/model.c").read_text()
    assert tw.load(tmp_path / "out").run({"ids": np.array([4, 0])})["rows"].tolist() == [[12, 13, 14], [0, 1, 2]]


def test_a_bad_index_is_an_error_and_the_model_goes_on(lookup):
    model = tw.compile(lookup, "c99")
    with pytest.raises(tw.Error, match="out of range"):
        model.run({"ids": np.array([1, 5])})
    (kernel,) = model.profile({"ids": np.array([1])})
    assert "take" in kernel.label


@pytest.mark.parametrize("size", [20_000_003, tw.dim("n")], ids=str)
def test_a_long_sum_keeps_its_small_terms(size):
    x = tw.placeholder((size,))
    assert tw.build([x], tw.ops.sum(x), "c99")(np.full(20_000_003, 0.1, "float32")) == pytest.approx(2e6, rel=1e-5)


@pytest.mark.parametrize(
    ("compiler", "options", "message"),
    [
        ("no-such-compiler", {}, "there is no C compiler 'no-such-compiler'; install one, or set CC"),
        ("cc -Dvoid=1", {}, "(?s)cc failed; set CC to another compiler. Its log: .*error"),
        ("cc", {"device": 0}, "has no variants and no devices"),
    ],
)
def test_what_it_cannot_do_is_an_error(lookup, monkeypatch, compiler, options, message):
    monkeypatch.setenv("CC", compiler)
    with pytest.raises(tw.Error, match=message):
        tw.compile(lookup, "c99", **options)
