"""What the templates of CPUs and GPUs alike ask of a workload, and the layouts that they want for it."""

from collections.abc import Mapping

from tilewright.dispatch.knobs import Config
from tilewright.dispatch.stages import Stages
from tilewright.dispatch.template import Decline, Template, Workload
from tilewright.ir.index import volume
from tilewright.ir.rewrite import typical
from tilewright.ir.tensor import Constant, stages
from tilewright.lower.float16 import fits_float16
from tilewright.ops.convolution import Convolution
from tilewright.ops.windows import default_layout, spatial_letters

FEW_CHANNELS = 8
_LONG_SUM = 1024


def channels_last(work: Workload) -> dict[str, str]:
    """Data with few channels is read where it lies: a change of layout would cost more than it saves."""
    c = Convolution(work.inputs, work.attrs)
    last = f"N{c.spatial}C"
    return {"layout": c.layout if typical(c.group_channels * c.groups) < FEW_CHANNELS else last, "out_layout": last}


def is_pointwise(c: Convolution) -> bool:
    return all((axis.window, axis.stride, axis.before, axis.after) == (1, 1, 0, 0) for axis in c.axes)


def require_static_groups(c: Convolution) -> None:
    if c.groups != 1 and not (isinstance(c.groups, int) and isinstance(c.group_filters, int)):
        raise Decline("the number of groups, and of filters in each, must be static")


def require_float16(work: Workload) -> None:
    """Decline unless the operands are float16, or may be rounded to it."""
    allowed = ("float16", "float32") if work.target.precision == "float16" else ("float16",)
    if any(x.dtype not in allowed for x in work.inputs):
        raise Decline("it takes float16 operands, or float32 ones with precision='float16'")
    for x in work.inputs:
        if isinstance(x.source, Constant) and x.dtype != "float16" and not fits_float16(x.source.read()):
            raise Decline("its weights are too large or too small for float16")


class PoolTemplate(Template):
    """The base of templates for `max_pool` and `avg_pool` whose vectors run along the channels."""

    def check(self, work: Workload) -> None:
        """A long average is left to the rules, which add it in pieces. One running total would drop its small terms."""
        if 0 in work.inputs[0].shape:
            raise Decline("the input is empty")
        for stage in stages([work.call.apply(work.inputs)], work.inputs):
            cells = typical(volume(k.extent for k in stage.reduce_axes))
            if stage.reducer and stage.reducer.is_sum and cells > _LONG_SUM:
                raise Decline(f"its window has over {_LONG_SUM} cells")

    def compute(self, work: Workload, config: Config) -> Stages:
        """The operator's own stages: `padded`, which is None with no padding, and `windows`, which reduces each one."""
        result = work.call.apply(work.inputs)
        windows = next(stage for stage in stages([result], work.inputs) if stage.reducer is not None)
        padded = next((x for x in windows.inputs if x not in work.inputs), None)
        return Stages(result, padded=padded, windows=windows.tensors[0])

    def layouts(self, work: Workload) -> Mapping[str, str]:
        """The channels go last. A layout that ends in a block of channels serves as it is."""
        layout = work.attrs["layout"] or default_layout(work.op, work.inputs[0])
        return {"layout": f"N{spatial_letters(layout)}C"} if layout.isalpha() else {}
