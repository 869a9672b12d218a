"""Plans that are written by hand, run both as machine code and by the Python walker."""

import numpy as np
import pytest

import tilewright as tw
from tilewright.backends.cpu.llvm import LLVMCodegen
from tilewright.dispatch import plugins
from tilewright.ir import expr
from tilewright.ir.index import ONE, ZERO
from tilewright.ir.tensor import Check
from tilewright.runtime.artifact import Artifact
from tilewright.runtime.model import Model
from tilewright.runtime.on_parts import PartsExecutable
from tilewright.runtime.options import Options
from tilewright.runtime.plan import (
    SIZE_LIMIT,
    Append,
    Branch,
    Plan,
    ReadSize,
    Reserve,
    SetSizes,
    Signature,
    Swap,
    TensorInfo,
    While,
)
from tilewright.runtime.weights import Weights

N, COUNT, LENGTH, OTHER, ITERATION = map(tw.dim, ("n of a plan", "count", "length", "other", "iteration"))
INPUTS = TensorInfo("x", tw.DType.UINT8, (N,)), TensorInfo("count", tw.DType.INT64, ())
READ_COUNT = ReadSize(COUNT.atom, "input 1", tw.DType.INT64, "the count is negative")


def compiled(plan):
    _, target = plugins.installed().resolve(Options.checked("cpu", 1))
    codegen = LLVMCodegen()
    return Artifact(plan, codegen.link(plan, {}, target), Weights(), "cpu", 1, codegen.loader).open(None)


def walked(plan):
    return Model(plan.signature, PartsExecutable(plan, []), "reference", 1)


@pytest.fixture(params=[compiled, walked])
def function_of(request):
    """Gives a function of `x` and `count`, which runs some statements and returns `LENGTH` bytes of the buffer "y"."""

    def make(*statements):
        signature = Signature(INPUTS, (TensorInfo("y", tw.DType.UINT8, (LENGTH,)),), counted=((LENGTH.atom, ""),))
        end = Reserve("output 0", LENGTH), Append("output 0", ZERO, "y", LENGTH)
        model = request.param(Plan(signature, (READ_COUNT, *statements, *end)))
        return lambda x, count: bytes(model.run({"x": np.frombuffer(x, np.uint8), "count": np.array(count)})["y"])

    return make


def test_a_loop_swaps_buffers_that_grow(function_of):
    """Each word is the last one and then the one before that. The sizes are set together, as a swap needs."""
    start = Append("y", ZERO, "input 0", N), Append("z", ZERO, "input 0", ONE)
    body = (
        Append("next", ZERO, "y", LENGTH),
        Append("next", LENGTH, "z", OTHER),
        Swap("y", "z"),
        Swap("y", "next"),
        SetSizes((LENGTH.atom, OTHER.atom), (LENGTH + OTHER, LENGTH)),
    )
    loop = While("loop", ITERATION.atom, expr.below_zero(ITERATION - COUNT), body)
    function = function_of(*start, SetSizes((LENGTH.atom, OTHER.atom), (N, ONE)), loop)
    for x, count in ((b"abc", 13), (b"q", 0), (b"tilewright", 5)):
        word, before = x, x[:1]
        for _ in range(count):
            word, before = word + before, word
        assert function(x, count) == word


def test_a_branch_on_sizes_makes_only_its_own_checks(function_of):
    few = Append("y", ZERO, "input 0", N), SetSizes((LENGTH.atom,), (N,))
    is_even = expr.below_zero(N % 2 - 1)
    many = Check(is_even, "it is odd"), Append("y", ZERO, "input 0", N), SetSizes((LENGTH.atom,), (N // 2,))
    function = function_of(Branch("choice", expr.below_zero(N - 4), few, many))
    assert [function(x, 0) for x in (b"abc", b"abcdef")] == [b"abc", b"abc"]
    with pytest.raises(tw.Error, match=r"^choice: it is odd \(n of a plan = 5 from axis 0 of 'x'\)$"):
        function(b"abcde", 0)


def test_division_rounds_down_and_takes_a_divisor_of_zero_as_one(function_of):
    size = (COUNT - 20) // N + (COUNT - 20) % N + tw.maximum(3 - COUNT, 0) + 20
    copies = While("loop", ITERATION.atom, expr.below_zero(ITERATION - size), (Append("y", ITERATION, "input 1", ONE),))
    function = function_of(Reserve("y", ZERO), copies, SetSizes((LENGTH.atom,), (ITERATION,)))
    for n, count in ((3, 1), (7, 6), (0, 9), (4, 45)):
        assert len(function(bytes(n), count)) == sum(divmod(count - 20, max(n, 1))) + max(3 - count, 0) + 20


def test_a_size_from_data_has_one_limit(function_of):
    function = function_of(Reserve("y", ZERO), SetSizes((LENGTH.atom,), (ZERO,)))
    assert function(b"", SIZE_LIMIT - 1) == b""
    with pytest.raises(tw.Error, match="the count is negative"):
        function(b"", -1)
    with pytest.raises(tw.Error, match=f"gives count the size {SIZE_LIMIT}, which is too large"):
        function(b"", SIZE_LIMIT)


def test_machine_code_refuses_a_size_that_would_wrap_round():
    model = compiled(Plan(Signature(INPUTS, ()), (READ_COUNT, Reserve("y", COUNT * COUNT + 5))))
    feeds = {"x": np.zeros(1, np.uint8)}
    with pytest.raises(tw.Error, match="too large for any machine"):
        model.run(feeds | {"count": np.array(2**32)})
    with pytest.raises(tw.Error, match="cannot allocate"):
        model.run(feeds | {"count": np.array(2**30)})
    assert model.run(feeds | {"count": np.array(9)}) == {}
