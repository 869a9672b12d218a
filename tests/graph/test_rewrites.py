"""The matcher, a plugin's rewrites, and the sharing of equal nodes."""

import numpy as np
import pytest

import tilewright as tw
from support import assert_close, assert_matches_reference, compiled, python_blocks, random_array
from tilewright import ops
from tilewright.compiler.choosing import TemplateChooser
from tilewright.dispatch import plugins
from tilewright.graph.passes import optimise
from tilewright.graph.rewriting import apply_rewrites
from tilewright.plugin.graph import Chain, Const, Number, OneOf, Op, Value, rewrite
from tilewright.runtime.options import Options


def cpu():
    return plugins.installed().resolve(Options("cpu", 2, None))[1]


def kernels(inputs, outputs):
    _, groups = optimise(tw.Graph(inputs, outputs), cpu(), TemplateChooser(plugins.installed(), cpu(), None))
    return [" ".join(node.call.op for node in group.nodes) for group in groups if not group.is_view]


def matches(pattern, inputs, outputs):
    found = []
    apply_rewrites(tw.Graph(inputs, outputs), [rewrite("probe", pattern)(found.append)], cpu())
    return found


def test_only_commutative_operands_match_in_either_order():
    x = tw.placeholder((3,))
    for op, count in ((ops.multiply, 1), (ops.subtract, 0)):
        for number in (2.5, tw.constant(2.5, "float32")):
            found = matches(Op(op.op, Op("exp", Value("x")), Number("n")), [x], op(number, ops.exp(x)))
            assert [(match["x"], match["n"]) for match in found] == [(x, 2.5)] * count


def test_a_name_stands_for_one_tensor_and_a_const_for_no_input():
    x, y = tw.placeholder((3,)), tw.placeholder((3,))
    pattern = Op("add", Value("x"), Op("exp", Value("x")))
    assert len(matches(pattern, [x], ops.add(x, ops.exp(x)))) == 1
    assert not matches(pattern, [x, y], ops.add(y, ops.exp(x)))
    assert not matches(Op("add", Value(), Const()), [x, y], ops.add(x, y))


def test_an_inner_node_that_others_read_matches_only_if_it_is_shared():
    x = tw.placeholder((3,))
    outputs = [ops.relu(inner := ops.exp(x)), inner]
    assert not matches(Op("relu", Op("exp")), [x], outputs)
    assert matches(Op("relu", Op("exp", shared=True)), [x], outputs)


def test_attributes_and_alternatives_narrow_a_match():
    x = tw.placeholder((3, 4))
    pattern = Op("relu", OneOf(Op("exp", name="exp"), Op("sum", name="sum", keepdims=True)))
    (match,) = matches(pattern, [x], [ops.relu(ops.sum(x, 0, keepdims=keeps)) for keeps in (True, False)])
    assert ("sum" in match, "exp" in match) == (True, False)
    with pytest.raises(tw.Error, match="rewrite 'probe' matched nothing named 'smu'; its names are 'sum'"):
        match["smu"]


def test_a_chain_may_branch_and_join_but_nothing_may_leave_it():
    x, other = tw.placeholder((3, 4)), tw.placeholder((4,))
    start = ops.softmax(x)
    shifted = ops.add(start, other)
    gate = ops.sigmoid(shifted)
    end = ops.multiply(gate, shifted)
    pattern = Op("sum", Chain(Op("softmax"), "steps"))
    assert [match["steps"] for match in matches(pattern, [x, other], ops.sum(end))] == [[shifted, gate, end]]
    assert [match["steps"] for match in matches(pattern, [x], ops.sum(start))] == [[]]
    assert not matches(pattern, [x, other], [ops.sum(end), gate])


@pytest.mark.parametrize(
    ("replace", "message"),
    [
        (lambda match: ops.sum(match["x"]), r"gave sum: float32\[\] in place of exp: float32\[3\]"),
        (lambda match: 1.0, "gave 1.0 in place of"),
        (lambda match: ops.relu(match.result), "reads the node that it replaces"),
        (lambda match: ops.exp(ops.negative(match["x"])), "still being changed by 'faulty'"),
        (lambda match: tw.placeholder((3,), name="stray"), "depend on stray"),
        (lambda match: {match["x"]: match.result}, "can replace only the results of the graph's nodes"),
    ],
)
def test_a_faulty_rewrite_is_an_error_that_names_it(replace, message):
    x = tw.placeholder((3,))
    with pytest.raises(tw.Error, match=message) as caught:
        apply_rewrites(tw.Graph([x], ops.exp(x)), [rewrite("faulty", Op("exp", Value("x")))(replace)], cpu())
    assert "'faulty'" in str(caught.value)


def test_the_documented_plugin_adds_its_rewrite(install_plugin, rng):
    (source,) = python_blocks("docs/rewrites.md")
    x = tw.placeholder((5, 19))
    y = ops.multiply(ops.sigmoid(x), x)
    assert kernels([x], y) == ["sigmoid multiply"]
    install_plugin("swish", source)
    assert kernels([x], y) == ["mine.swish"]
    data = random_array(rng, x.shape)
    assert_close(tw.build([x], y)(data), data / (1 + np.exp(-data)))


def test_a_composite_that_no_template_takes_falls_apart(rng):
    @ops.operator("mine.projected", composite=True)
    def projected(x: tw.Tensor, w: tw.Tensor) -> tw.Tensor:
        return ops.relu(ops.dense(x, w))

    x = tw.placeholder((5, 19))
    y = ops.negative(projected(x, tw.constant(random_array(rng, (7, 19)))))
    assert kernels([x], y) == ["dense relu negative"]
    assert_matches_reference([x], y, [random_array(rng, x.shape)])


def test_equal_nodes_are_computed_once_and_unequal_ones_are_not_merged(rng):
    x = tw.placeholder((5, 19))
    assert kernels([x], ops.add(ops.softmax(x), ops.softmax(x))) == ["softmax add"]
    numbers = (0.0, -0.0, 1, 1.0, float("nan"))
    assert_matches_reference([x], [ops.divide(1, ops.multiply(x, n)) for n in numbers], [random_array(rng, x.shape)])


def test_like_calls_share_a_definition_and_a_kernel():
    @ops.operator("mine.shifted")
    def shifted(x: tw.Tensor) -> tw.Tensor:
        k = tw.reduce_axis(x.shape[0])
        return tw.compute(x.shape, lambda i: tw.sum(x[k] * x[i], over=k))

    x = tw.placeholder((5,))
    assert ops.exp(x).call.definition is ops.exp(ops.exp(x)).call.definition
    launches = compiled([x], shifted(shifted(shifted(x)))).plan.launches
    assert (len(launches), len({launch.kernel for launch in launches})) == (3, 1)


def test_like_calls_in_one_schedule_have_arrays_and_axes_of_their_own(rng):
    x = tw.placeholder((6, 6))
    y = ops.transpose(ops.transpose(ops.cumsum(ops.cumsum(x, 0), 0)))
    data = random_array(rng, x.shape)
    assert_close(tw.build([x], tw.Schedule(y))(data), data.cumsum(0).cumsum(0))


def test_an_attribute_that_can_change_is_read_at_each_call(rng):
    @ops.operator("mine.scaled")
    def scaled(x: tw.Tensor, settings: dict) -> tw.Tensor:
        return ops.pad(x, [(0, settings["extra"])])

    x, settings = tw.placeholder((5,)), {"extra": 1}
    first = scaled(x, settings)
    settings["extra"] = 2
    assert (first.shape, scaled(x, settings).shape) == ((6,), (7,))


def test_an_operator_may_have_several_results_that_read_each_other(target, rng):
    @ops.operator("mine.centred")
    def centred(x: tw.Tensor) -> tuple[tw.Tensor, tw.Tensor]:
        mean = ops.mean(x, -1, keepdims=True)
        return ops.subtract(x, mean), mean

    x = tw.placeholder((5, 19))
    data = random_array(rng, x.shape)
    rest, mean = tw.build([x], centred(ops.exp(x)), target)(data)
    assert_close(mean, np.exp(data).mean(-1, keepdims=True))
    assert_close(rest, np.exp(data) - mean)


def test_an_operator_may_count_a_size_from_its_data():
    @ops.operator("mine.positives")
    def positives(x: tw.Tensor) -> tw.Tensor:
        return ops.argwhere(ops.greater(x, 0))

    x, y = tw.placeholder((4,)), tw.placeholder((4,))
    first, second = tw.build([x, y], [positives(x), positives(y)])(np.float32([1, 0, 2, 3]), np.float32([0, 0, 5, 0]))
    assert (first.tolist(), second.tolist()) == ([[0], [2], [3]], [[2]])


def test_a_long_row_of_reshapes_becomes_none():
    x = y = tw.placeholder((4, 6))
    for n in range(500):
        y = ops.reshape(y, (4, 6) if n % 2 else (2, 12))
    assert kernels([x], ops.exp(y)) == ["exp"]


def test_a_size_from_data_may_stay_inside_an_operator():
    @ops.operator("mine.sum_of_positions")
    def sum_of_positions(x: tw.Tensor) -> tw.Tensor:
        return ops.sum(ops.argwhere(x))

    x, y = tw.placeholder((4,)), tw.placeholder((4,))
    sums = tw.build([x, y], [*map(sum_of_positions, (x, y))])(np.float32([1, 0, 2, 3]), np.float32([0, 0, 5, 0]))
    assert [*map(int, sums)] == [5, 2]


def test_an_operator_may_read_data_that_is_not_among_its_inputs():
    x, y = tw.placeholder((2,)), tw.placeholder((2,))

    @ops.operator("mine.blended")
    def blended(terms: dict) -> tw.Tensor:
        return ops.add(terms["first"], y)

    result = blended({"first": ops.negative(x)})
    assert tw.build([x, y], result)(np.float32([1, 2]), np.float32([10, 30])).tolist() == [9, 28]


def test_an_operators_function_runs_again_for_the_next_model():
    @ops.operator("mine.scaled")
    def scaled(x: tw.Tensor) -> tw.Tensor:
        return ops.multiply(x, factor)

    x, graphs = tw.placeholder((1,), name="x"), []
    for factor in (2, 3):
        graphs.append(tw.Graph([x], {"y": scaled(x)}))
        assert tw.compile(graphs[-1]).run({"x": np.float32([5])})["y"] == 5 * factor


def test_a_rewrite_may_take_many_rounds_if_each_makes_the_graph_smaller(rng):
    x = y = tw.placeholder((1, 2, 4, 4))
    for _ in range(60):
        y = ops.pad(y, [(0, 0), (0, 0), (0, 1), (0, 0)])
    y = ops.conv2d_nchw(y, tw.constant(random_array(rng, (2, 2, 3, 3))))
    assert_matches_reference([x], [y], [random_array(rng, x.shape)])


def test_a_choice_between_tables_is_made_only_for_the_rows_that_are_read(rng):
    flag, rows = tw.placeholder((1,), "bool"), tw.placeholder((3,), "int64")
    short, long = (random_array(rng, (50, 7)) for _ in range(2))
    table = ops.where(flag, tw.constant(long), tw.constant(short))
    outputs = [ops.take(table, rows, 0), ops.take(table, ops.flip(rows), 0)]
    _, groups = optimise(tw.Graph([flag, rows], outputs), cpu(), TemplateChooser(plugins.installed(), cpu(), None))
    assert all(node.shape != table.shape for group in groups for node in group.nodes)
    kernel = tw.build([flag, rows], outputs)
    for is_long, values in ((False, short), (True, long)):
        assert_close(kernel(np.array([is_long]), np.array([49, 0, 3]))[1], values[[3, 0, 49]])
