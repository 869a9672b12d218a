"""ONNX's own definitions of operators in terms of others. They are in the onnx package, which loads only if needed."""

from collections.abc import Iterable, Mapping, Sequence
from typing import Any

from tilewright.errors import Error
from tilewright.ir.tensor import Tensor
from tilewright.onnx.limits import OLDEST_OPSET
from tilewright.onnx.protos import AttributeProto, FunctionProto, NodeProto, TypeProto
from tilewright.onnx.tensors import code_of

FunctionKey = tuple[str, str, str]
"""What a node calls: a domain, a name and an overload."""

EXPANDED = frozenset({
    "Attention", "BlackmanWindow", "CausalConvWithState", "Celu", "CenterCropPad", "GeGLU", "GroupedMatMul",
    "HammingWindow", "HannWindow", "LinearAttention", "NegativeLogLikelihoodLoss", "Pack",
    "RMSNormalization", "Shrink", "SoftmaxCrossEntropyLoss", "Softsign", "SwiGLU", "Swish",
    "Unpack", "ai.onnx.preview.FlexAttention",
})  # fmt: skip
"""The operators that have no converter, and run as their function bodies."""
_READ_FROM_OPSET_1 = frozenset({
    "Affine", "Crop", "DynamicSlice", "ImageScaler", "LayerNormalization", "MeanVarianceNormalization",
    "ParametricSoftplus", "Reshape", "Scale", "ScaledTanh", "SimplifiedLayerNormalization", "ThresholdedRelu",
})  # fmt: skip
"""The operators whose converters know their earliest forms, though ONNX has since changed them or did not list them."""


def domain_of(owner: Any) -> str:
    """The domain of a node, a function or an opset. The default domain is always the empty string."""
    return "" if owner.domain == "ai.onnx" else str(owner.domain)


def key_of(node: NodeProto) -> FunctionKey:
    return domain_of(node), node.op_type, node.overload


def op_name(node: NodeProto) -> str:
    """A node's operator, with its domain in front unless that is the default one."""
    return f"{domain}.{node.op_type}" if (domain := domain_of(node)) else str(node.op_type)


def opsets_in(entries: Iterable[Any]) -> dict[str, int]:
    return {domain_of(entry): entry.version for entry in entries}


def require_unchanged(op: str, opset: int) -> None:
    """Refuse an opset older than the oldest that we support, unless the operator has not changed since."""
    if op in _READ_FROM_OPSET_1 and opset >= 1:
        return
    from onnx import defs

    if opset < 1 or not defs.has(op, OLDEST_OPSET) or defs.get_schema(op, OLDEST_OPSET).since_version > opset:
        raise Error(
            f"its meaning in opset {opset} is not supported; convert the model to opset {OLDEST_OPSET} or later"
        )


def standard_body(
    node: NodeProto,
    attributes: Mapping[str, AttributeProto],
    inputs: Sequence[Tensor | None],
    opsets: Mapping[str, int],
) -> FunctionProto:
    """ONNX's definition of a node as a function, for the model's opset and these inputs and attributes."""
    import onnx

    domain = domain_of(node)
    types = [TypeProto() if x is None else _type_of(x) for x in inputs]
    opset = opsets.get(domain, 0)
    if not onnx.defs.has(node.op_type, opset, domain) or (not domain and opset > onnx.defs.onnx_opset_version()):
        raise Error(
            f"onnx {onnx.__version__} has no definition of it in opset {opset}; check the opset, or upgrade onnx"
        )
    schema: Any = onnx.defs.get_schema(node.op_type, opset, domain)
    names = [f"input{n}" * (x is not None) for n, x in enumerate(inputs)]
    call = NodeProto(op_type=node.op_type, domain=domain, input=names, output=node.output)
    for name, attribute in attributes.items():
        call.attribute.append(attribute)
        call.attribute[-1].name = name
    fixed = schema.function_opset_versions
    tailored = schema.context_dependent_function_opset_versions
    version = max((n for n in (*fixed, *tailored) if n <= opset), default=min((*fixed, *tailored), default=0))
    try:
        imports = [onnx.helper.make_opsetid(*entry) for entry in opsets.items()]
        onnx.shape_inference.infer_node_outputs(schema, call, dict(zip(names, types, strict=True)), None, None, imports)
        data = (
            schema.get_function_with_opset_version(version)
            if version in fixed
            else schema.get_context_dependent_function_with_opset_version(
                version, call.SerializeToString(), [each.SerializeToString() for each in types]
            )
        )
    except (onnx.checker.ValidationError, onnx.shape_inference.InferenceError, RuntimeError, ValueError) as problem:
        raise Error(f"it does not meet ONNX's definition: {str(problem).strip()}") from None
    body: FunctionProto = FunctionProto.FromString(data)
    if not body.node:
        raise Error("ONNX gives no definition of it for these attributes and inputs")
    body.attribute_proto.extend(each.default_value for each in schema.attributes.values() if each.default_value.type)
    return body


def _type_of(x: Tensor) -> TypeProto:
    result = TypeProto()
    result.tensor_type.elem_type = code_of(x.dtype)
    result.tensor_type.shape.SetInParent()
    for size in x.shape:
        result.tensor_type.shape.dim.add(**({"dim_value": size} if isinstance(size, int) else {}))
    return result
