"""The operators of `ai.onnx.ml`, those of ONNX's first opsets, and sparse tensors. ONNX Runtime is the oracle."""

import numpy as np
import pytest
from onnx import helper, numpy_helper

import tilewright as tw
from support import assert_close, onnx_model, random_array, run_onnxruntime


def ml(op, inputs, outputs, **attributes):
    return helper.make_node(op, inputs.split(), outputs.split(), domain="ai.onnx.ml", **attributes)


def model_of(nodes, feeds, opset=17, weights=None):
    """Each result of a node is an output, and the first axis of each input is open."""
    model = onnx_model(nodes, feeds, [name for node in nodes for name in node.output], weights, opset)
    model.opset_import.add(domain="ai.onnx.ml", version=4)
    for info in model.graph.input:
        info.type.tensor_type.shape.dim[0].dim_param = f"{info.name}s"
    return model


def assert_as_onnxruntime(model, feeds, target):
    results = tw.compile(model, target).run(feeds)
    for (name, got), want in zip(results.items(), run_onnxruntime(model, feeds), strict=True):
        assert_close(got, want, message=name)


def test_the_steps_of_a_pipeline(target, rng):
    x = random_array(rng, (7, 3))
    x[2] = 0
    x[3] = -abs(x[3])
    gaps = np.where(x > 0.5, np.nan, np.round(x)).astype("float32")
    codes = rng.integers(-1, 5, (7, 2))

    def linear(rows):
        return {"coefficients": random_array(rng, 3 * rows).tolist(), "intercepts": random_array(rng, rows).tolist()}

    nodes = [
        ml("Scaler", "x", "scaled", offset=[1.0, 2.0, 3.0], scale=[0.5, 0.25, 3.0]),
        ml("Scaler", "codes", "scaled_codes", offset=[1.5], scale=[0.3]),
        *(ml("Normalizer", "x", norm, norm=norm) for norm in ("MAX", "L1", "L2")),
        ml("Binarizer", "x", "binary", threshold=0.2),
        ml("Imputer", "gaps", "filled", imputed_value_floats=[1.0, 2.0, 3.0], replaced_value_float=np.nan),
        ml("Imputer", "codes", "filled_codes", imputed_value_int64s=[9], replaced_value_int64=-1),
        ml("ArrayFeatureExtractor", "x columns", "picked"),
        ml("ArrayFeatureExtractor", "columns columns", "picked_from_vector"),
        ml("FeatureVectorizer", "x scaled", "joined", inputdimensions=[2, 5]),
        ml("OneHotEncoder", "codes", "hot", cats_int64s=[4, 0, 2]),
        ml("LabelEncoder", "codes", "encoded", keys_int64s=[3, 1, 0], values_floats=[0.5, 7.0, 2.0], default_float=9.0),
        ml("LabelEncoder", "codes", "narrow", keys_int64s=[2], values_int64s=[8]),
        ml("LabelEncoder", "codes", "sparse", keys_int64s=[10**9, 1, -(2**63)], values_int64s=[4, 5, 6]),
        ml("LabelEncoder", "gaps", "decoded", keys_floats=[np.nan, -1.0], values_int64s=[5, 6]),
        ml("LinearRegressor", "x", "one_target", **linear(1), post_transform="LOGISTIC"),
        ml("LinearRegressor", "x", "targets", **linear(2), targets=2, post_transform="LOGISTIC"),
        ml("LinearClassifier", "x", "label scores", **linear(3), classlabels_ints=[7, 5, 6], post_transform="SOFTMAX"),
        ml("LinearClassifier", "x", "side sides", **linear(1), classlabels_ints=[7, 5], post_transform="LOGISTIC"),
    ]
    feeds = {"x": x, "gaps": gaps, "codes": codes}
    assert_as_onnxruntime(model_of(nodes, feeds, weights={"columns": [2, 0, 0, 1]}), feeds, target)


def test_a_final_zip_map_gives_a_dict_for_each_row(rng):
    feeds = {"x": random_array(rng, (2, 3))}
    model = model_of([ml("ZipMap", "x", "y", classlabels_int64s=[7, 5, 6])], feeds)
    assert tw.compile(model, "reference").run(feeds)["y"] == run_onnxruntime(model, feeds)[0]
    with pytest.raises(tw.Error, match="its classlabels_strings are strings"):
        tw.compile(model_of([ml("ZipMap", "x", "y", classlabels_strings=["a", "b", "c"])], feeds))


def test_an_unknown_category_fails_the_run_if_the_encoder_says_so():
    feeds = {"x": np.array([1, 2])}
    model = tw.compile(model_of([ml("OneHotEncoder", "x", "y", cats_int64s=[2, 1], zeros=0)], feeds), "reference")
    assert model.run(feeds)["y"].tolist() == [[0, 1], [1, 0]]
    with pytest.raises(tw.Error, match="a value is in none of its categories"):
        model.run({"x": np.array([1, 3])})


def test_the_operators_of_the_first_opsets(target, rng):
    def node(op, output, *more_inputs, **attributes):
        return helper.make_node(op, ["x", *more_inputs], [output], **attributes)

    nodes = [
        node("Affine", "affine", alpha=0.5, beta=2.0),
        node("Scale", "scaled", scale=3.0),
        node("ScaledTanh", "tanh", alpha=0.5, beta=2.0),
        node("ParametricSoftplus", "softplus", alpha=0.5, beta=2.0),
        node("ThresholdedRelu", "relu", alpha=0.3),
        node("ImageScaler", "image", scale=0.5, bias=[1.0, 2.0, 3.0]),
        node("Crop", "bordered", border=[1, 2, 3, 0]),
        node("Crop", "sized", border=[1, 2, 0, 0], scale=[3, 4]),
        node("DynamicSlice", "sliced", "starts", "ends", "axes"),
        node("MeanVarianceNormalization", "normal"),
        node("MeanVarianceNormalization", "centred", across_channels=1, normalize_variance=0),
        node("Reshape", "reshaped", shape=[0, -1, 7]),
        node("MaxRoiPool", "pooled", "regions", pooled_shape=[2, 3], spatial_scale=0.5),
    ]
    regions = np.array([[0, 1, 3, 13, 9], [1, -5, -3, 4, 30], [1, 40, 40, 50, 50], [0, 6, 6, 2, 2]], "float32")
    feeds = {"x": random_array(rng, (2, 3, 7, 9)), "regions": regions}
    assert_as_onnxruntime(model_of(nodes, feeds, 4, {"starts": [1], "ends": [-2], "axes": [3]}), feeds, target)


def sparse(name, indices, shape=(2, 3)):
    values = numpy_helper.from_array(np.arange(1, len(indices) + 1, dtype="float32"), name)
    return helper.make_sparse_tensor(values, numpy_helper.from_array(np.array(indices)), shape)


def with_sparse_weight(weight):
    nodes = [
        helper.make_node("Constant", [], ["c"], sparse_value=sparse("", [[0, 2], [1, 0]])),
        helper.make_node("Sum", ["x", "w", "c"], ["y"]),
    ]
    model = onnx_model(nodes, {"x": (2, 3)})
    model.graph.sparse_initializer.append(weight)
    return model


def test_sparse_tensors_are_dense_constants(rng):
    assert_as_onnxruntime(with_sparse_weight(sparse("w", [1, 3, 5])), {"x": random_array(rng, (2, 3))}, "reference")


@pytest.mark.parametrize(
    ("weight", "message"),
    [
        (sparse("w", [1, 6]), "an index of sparse tensor 'w' is out of range"),
        (sparse("w", [[0, 3]]), "an index of sparse tensor 'w' is out of range"),
        (sparse("w", [[0, 0, 0]]), "must have an integer index, or a row of 2"),
        (sparse("w", [0], (2**20, 2**20)), "takes the model past"),
    ],
    ids=["flat", "coordinates", "rank", "size"],
)
def test_a_bad_sparse_tensor_is_refused(weight, message):
    with pytest.raises(tw.Error, match=message):
        tw.compile(with_sparse_weight(weight))
