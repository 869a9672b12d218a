"""The base of the CPU templates for operators that are one contraction. It picks the micro-kernel for the driver."""

import weakref
from typing import ClassVar

from tilewright.backends.contraction import Contraction, contraction_of
from tilewright.backends.cpu.micro_kernels import micro_kernels_for
from tilewright.backends.cpu.templates.product import TiledProduct
from tilewright.backends.nests import inline
from tilewright.dispatch.knobs import Choice, Config, Knobs
from tilewright.dispatch.stages import Stages
from tilewright.dispatch.template import Decline, Template, Variant, Workload
from tilewright.graph.encoded import narrow_dtype
from tilewright.graph.fold import value_of
from tilewright.ir.dtype import DType
from tilewright.ir.tensor import Tensor
from tilewright.ops.quantisation import BYTES
from tilewright.schedule import Schedule
from tilewright.target.micro_kernel import Encoding, MicroKernel


class DrivenTemplate(Template):
    """Runs `dense`, `batch_matmul` or a convolution on the driver, with the best micro-kernel for its operands."""

    product: ClassVar[type[TiledProduct]] = TiledProduct
    """The driver."""
    stage_name: ClassVar[str]
    """The name of the result's stage, with which those of the others begin."""

    def check(self, work: Workload) -> None:
        if 0 in contraction_of(work).shape:
            raise Decline("the result is empty")

    def estimate(self, work: Workload) -> float:
        return self.micro_kernel(work, {}).cost

    def knobs(self, work: Workload) -> Knobs:
        knobs = self.tiled(work, {}).knobs()
        kernels = self.micro_kernels(work)
        if all(kernel.instruction is None for kernel in kernels.values()) and len(kernels) == 1:
            return knobs
        return {"instruction": Choice(*kernels, default=next(iter(kernels))), **knobs}

    def variants(self, work: Workload, config: Config) -> list[Variant]:
        return self.tiled(work, config).variants(config)

    def compute(self, work: Workload, config: Config) -> Stages:
        c = contraction_of(work)
        product = self.tiled(work, config)
        sums = product.sums(c, config, self.stage_name, stages_rows=self.stages_rows(work))
        return product.result(c, sums, self.stage_name)

    def schedule(self, s: Schedule, work: Workload, config: Config) -> None:
        sums = work.stages.sums
        self.tiled(work, config).schedule(s, config, sums, stages_rows=self.stages_rows(work))
        if not config.get("copy_padding") or sums.converted is not None or sums.rows is not None:
            inline(s, work.stages.image)

    def stages_rows(self, work: Workload) -> bool:
        """Whether each task computes its own rows of the data, from the nodes that have joined the kernel."""
        return False

    def micro_kernels(self, work: Workload) -> dict[str, MicroKernel]:
        """Those that take the workload, by name and the cheapest first. Those for int8 need `multiplies_bytes`."""
        data, weights = (x.dtype for x in work.inputs)
        is_allowed = self.multiplies_bytes or data not in BYTES or weights not in BYTES
        return micro_kernels_for(work.target, data, weights, work.attrs["out_dtype"], with_instructions=is_allowed)

    def micro_kernel(self, work: Workload, config: Config) -> MicroKernel:
        """The one that the config names, or else the cheapest."""
        kernels = self.micro_kernels(work)
        return kernels[config.get("instruction") or next(iter(kernels))]

    def tiled(self, work: Workload, config: Config) -> TiledProduct:
        """The driver for a workload."""
        c = contraction_of(work)
        kernel = self.micro_kernel(work, config)
        batch_axes = len(c.batch_axes) if work.op == "batch_matmul" else None
        sizes = (c.left.size, c.right.size, c.depth, c.depth_shape[-1], c.groups)
        weight_encoding = _weight_encoding(work, kernel)
        return self.product(
            *sizes,
            c.dtype,
            work.target,
            batch_axes,
            micro_kernel=kernel,
            data_encoding=_data_encoding(work, c, kernel),
            weight_encoding=weight_encoding,
            narrow_weights=_narrow_weights(work, kernel, weight_encoding),
        )


class Int8Template(DrivenTemplate):
    """What the templates named `int8` add to those for other types. Quantised models ask for their estimates."""

    multiplies_bytes = True

    def check(self, work: Workload) -> None:
        if any(x.dtype not in BYTES for x in work.inputs) or work.attrs["out_dtype"] is not DType.INT32:
            raise Decline("it takes only int8 and uint8 operands, and an int32 result")
        if self.micro_kernel(work, {}).instruction is None:
            raise Decline("the processor has no instruction for it")
        if any(0 in x.shape for x in work.inputs) or work.constant[0]:
            raise Decline("an operand is empty, or the data is constant")
        super().check(work)

    def upgrade(self, work: Workload, config: Config) -> Config:
        """In logs of format 1, `prefetch` may be true or false, and a tile's width may be given in `columns`."""
        upgraded = dict(config)
        if isinstance(upgraded.get("prefetch"), bool):
            upgraded["prefetch"] = "weights" if upgraded["prefetch"] else "none"
        if isinstance(upgraded.get("columns"), int):
            upgraded["vectors"] = upgraded.pop("columns") // self.tiled(work, {}).lanes
        return upgraded


class SmallWeightsTemplate(Int8Template):
    """Takes a micro-kernel that is exact only for small weights, such as those of a quantiser's "reduced range".

    It is a template of its own because layers share a kernel only if they have the same template. Where the best
    micro-kernel takes any weights, it is the same as `int8`, which wins the tie.
    """

    def micro_kernels(self, work: Workload) -> dict[str, MicroKernel]:
        dtypes = (work.inputs[0].dtype, work.inputs[1].dtype, work.attrs["out_dtype"])
        kernels = micro_kernels_for(work.target, *dtypes, with_instructions=True, for_small_weights=True)
        cheapest = next(iter(kernels.values()))
        return {cheapest.name: cheapest}

    def check(self, work: Workload) -> None:
        super().check(work)
        largest = self.micro_kernel(work, {}).largest_weight
        if largest is None:
            return
        if not work.constant[1] or _largest_magnitude(work.call.inputs[1]) > largest:
            raise Decline(f"the weights must be constants from {-largest} to {largest}")


_magnitudes: weakref.WeakKeyDictionary[Tensor, int] = weakref.WeakKeyDictionary()


def _largest_magnitude(weights: Tensor) -> int:
    if weights not in _magnitudes:
        values = value_of(weights)
        _magnitudes[weights] = max(int(values.max()), -int(values.min()))
    return _magnitudes[weights]


def _data_encoding(work: Workload, c: Contraction, kernel: MicroKernel) -> Encoding | None:
    """How the data is converted, once; or None, if the micro-kernel can read it where it lies."""
    source = work.inputs[0].dtype
    encoding = kernel.data[source]
    may_lie_as_float16 = work.target.precision == "float16" and source is DType.FLOAT32
    if encoding != Encoding(source) or source is not kernel.factors[0] or may_lie_as_float16:
        return encoding
    has_whole_steps = c.depth_shape[-1] % kernel.depth == 0
    return None if kernel.depth == 1 or (has_whole_steps and c.left.is_depth_contiguous) else encoding


def _weight_encoding(work: Workload, kernel: MicroKernel) -> Encoding:
    """Weights that are packed at run time are widened by that same copy."""
    if kernel.instruction is None and not work.constant[1]:
        return Encoding(kernel.sums)
    return kernel.weights[work.inputs[1].dtype]


def _narrow_weights(work: Workload, kernel: MicroKernel, encoding: Encoding) -> DType | None:
    """The type in which packed weights are stored, if it is narrower than the one in which they are multiplied.

    The encoding may say so. The compiler also keeps weights narrow that were widened in the model, or that the
    precision lets it round. A subclass of `Encoding` does its own decoding, which stays at each load.
    """
    if not work.constant[1] or type(encoding) is not Encoding:
        return None
    stored = encoding.stored
    if stored is kernel.factors[1] and stored.is_float:
        rounded = DType.FLOAT16 if work.target.precision == "float16" and stored is DType.FLOAT32 else stored
        stored = narrow_dtype(work.call.inputs[1]) or rounded
    return stored if stored.bytes < kernel.factors[1].bytes else None
