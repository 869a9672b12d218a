"""Times the `cuda` target beside PyTorch (cuDNN and cuBLAS) on one GPU, in one run. It downloads nothing.

Usage: cuda_race.py [--device D] [grouped] [int8] [depthwise] [deformable] [models]

Inputs and outputs are on the GPU for both. A layer's time is that of its kernels, by CUDA events, and PyTorch's is the
better of its two layouts, replayed as a CUDA graph so that Python does not count. A model's time is that of a whole
call, and PyTorch's is the better of eager mode and a CUDA graph. TF32 is off, so float32 means float32 for both.
PyTorch has no grouped int8 convolution on a GPU, so int8 is set beside its float16, and checked against float64.

`--device emulated` tries the script itself on the CPU, with tiny sizes. Those times mean nothing.
"""

import argparse
import contextlib
import functools
import io
import statistics
import sys
import time
import warnings
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass
from typing import Any

import torch
from torch.nn import functional

import tilewright as tw

# Channels, the size of the map, and the stride.
RESNEXT50 = [(128, 56, 1), (256, 56, 2), (256, 28, 1), (512, 28, 2), (512, 14, 1), (1024, 14, 2), (1024, 7, 1)]
MOBILENETV2 = [(32, 112, 1), (96, 112, 2), (144, 56, 1), (192, 28, 1), (384, 14, 1), (576, 14, 2), (960, 7, 1)]
DEFORMABLE = [(128, 56, 1), (256, 28, 1), (512, 14, 1)]
ROUNDS = 30


@dataclass
class Bench:
    device: str

    def __post_init__(self) -> None:
        self.is_real = self.device != "emulated"
        self.where = torch.device(f"cuda:{self.device}" if self.is_real else "cpu")
        self.batches = (1, 32) if self.is_real else (1,)
        self.is_wrong = False

    def random(self, *shape: int) -> Any:
        return torch.randn(shape, device=self.where)

    def layers(self, table: Sequence[tuple[int, int, int]]) -> Iterator[tuple[int, ...]]:
        for channels, size, stride in table if self.is_real else table[:1]:
            for batch in self.batches:
                yield batch, channels, size if self.is_real else 8, stride

    def median(self, measure: Callable[[], float]) -> float:
        return statistics.median([measure() for _ in range(ROUNDS + 3 if self.is_real else 1)][-ROUNDS:])

    def wall(self, function: Callable[[], object]) -> float:
        start = time.perf_counter()
        function()
        if self.is_real:
            torch.cuda.synchronize()
        return time.perf_counter() - start

    def graphed(self, function: Callable[[], object]) -> Callable[[], object]:
        if not self.is_real:
            return function
        self.median(lambda: self.wall(function))
        graph = torch.cuda.CUDAGraph()
        with torch.cuda.graph(graph):
            function()
        return graph.replay  # type: ignore[no-any-return]

    def events(self, function: Callable[[], object]) -> float:
        if not self.is_real:
            return self.wall(function)
        start, end = (torch.cuda.Event(enable_timing=True) for _ in range(2))
        start.record()
        function()
        end.record()
        end.synchronize()
        return float(1e-3 * start.elapsed_time(end))

    def report(self, name: str, ours: float, theirs: float, got: Any, want: Any, tolerance: float, aim: float) -> None:
        error = float((torch.as_tensor(got).double() - want.cpu().double()).norm() / want.double().norm())
        self.is_wrong |= not error <= tolerance
        verdict = "WRONG" if not error <= tolerance else "met" if theirs >= aim * ours else "short"
        print(
            f"| {name} | {1e6 * ours:.1f} | {1e6 * theirs:.1f} | {theirs / ours:.2f} | {aim} {verdict} | {error:.0e} |"
        )

    def layer(
        self,
        name: str,
        graph: tw.Graph,
        inputs: Sequence[Any],
        peers: Sequence[Callable[[], Any]],
        want: Any,
        aim: float,
    ) -> None:
        model = tw.compile(graph, "cuda", device=self.device)
        feeds = {key: value.contiguous() for key, value in zip(graph.inputs, inputs, strict=True)}
        ours = self.median(lambda: sum(kernel.seconds for kernel in model.profile(feeds)))
        theirs = min(self.median(functools.partial(self.events, self.graphed(peer))) for peer in peers)
        (got,) = model.run(feeds).values()
        self.report(name, ours, theirs, got, want, 1e-4 if want.is_floating_point() else 0, aim)


def convolutions(bench: Bench, kind: str) -> None:
    for batch, channels, size, stride in bench.layers(MOBILENETV2 if kind == "depthwise" else RESNEXT50):
        groups = channels if kind == "depthwise" else 32
        x = bench.random(batch, channels, size, size)
        w = bench.random(channels, channels // groups, 3, 3)
        conv = functools.partial(functional.conv2d, stride=stride, padding=1, groups=groups)
        arrange: Callable[[Any], Any] = lambda t: t.permute(0, 2, 3, 1)  # noqa: E731
        options: dict[str, Any] = {"layout": "NHWC"}
        if kind == "int8":
            x, w = ((t * 30).clamp(-128, 127).round().half() for t in (x, w))
            arrange = lambda t: t.unflatten(1, (-1, 4)).permute(0, 1, 3, 4, 2)  # noqa: E731
            options = {"layout": "NCHW4c", "out_dtype": "int32"}
        ours, weights = (t.to(torch.int8) if kind == "int8" else t for t in (arrange(x), w))
        data = tw.placeholder(ours.shape, "int8" if kind == "int8" else "float32")
        constant = tw.constant(weights.cpu().numpy())
        y = tw.ops.conv(data, constant, stride=stride, padding=1, groups=groups, weight_layout="OIHW", **options)
        forms = (torch.contiguous_format, torch.channels_last)
        peers = [functools.partial(conv, *(t.contiguous(memory_format=form) for t in (x, w))) for form in forms]
        want = arrange(conv(x.double(), w.double()))
        name = f"{kind} {channels} x {size}²{'/2' * (stride - 1)}, batch {batch}"
        bench.layer(name, tw.Graph([data], y), [ours], peers, want.round().long() if kind == "int8" else want, 1.0)


def deformable(bench: Bench, kind: str) -> None:
    try:
        from torchvision.ops import deform_conv2d
    except ImportError:
        print("| deformable: torchvision is not installed, so PyTorch samples by grid_sample | | | | | |")
        deform_conv2d = _by_grid_sample
    for batch, channels, size, _ in bench.layers(DEFORMABLE):
        x, offset = bench.random(batch, channels, size, size), bench.random(batch, 18, size, size)
        w = bench.random(channels, channels, 3, 3)
        inputs = [tw.placeholder(t.shape) for t in (x, offset)]
        y = tw.ops.deformable_conv2d(inputs[0], inputs[1], tw.constant(w.cpu().numpy()), padding=1)
        peer = functools.partial(deform_conv2d, x, offset, w, padding=1)
        bench.layer(
            f"{kind} {channels} x {size}², batch {batch}", tw.Graph(inputs, y), [x, offset], [peer], peer(), 0.7
        )


def _by_grid_sample(x: Any, offset: Any, w: Any, padding: int) -> Any:
    (batch, channels, size, _) = x.shape
    taps = torch.arange(9, device=x.device).view(9, 1, 1)
    cells = torch.arange(size, device=x.device) - padding
    rows, columns = offset[:, 0::2] + taps // 3 + cells.view(-1, 1), offset[:, 1::2] + taps % 3 + cells
    grid = torch.stack([columns, rows], -1).flatten(1, 2) * (2 / (size - 1)) - 1
    samples = functional.grid_sample(x, grid, align_corners=True).view(batch, channels * 9, size, size)
    return functional.conv2d(samples, w.flatten(1)[..., None, None])


def models(bench: Bench, kind: str) -> None:
    """The architectures, with seeded weights."""
    import transformers as hf

    from export_models import FirstOutput, seeded

    text = hf.BertConfig(hidden_size=384, num_hidden_layers=6, num_attention_heads=12, intermediate_size=1536)
    networks = {
        "resnet50": seeded(hf.ResNetConfig(num_labels=1000)),
        "mobilenetv2": seeded(hf.MobileNetV2Config(num_labels=1000, tf_padding=False)),
        "minilm": hf.BertModel(text, add_pooling_layer=False),
    }
    side, length = (224, 128) if bench.is_real else (32, 4)
    for name, network in networks.items():
        for batch in bench.batches:
            x = torch.randint(30522, (batch, length)) if name == "minilm" else torch.randn(batch, 3, side, side)
            peer = FirstOutput(network).eval().float().cpu()
            file = io.BytesIO()
            with warnings.catch_warnings(action="ignore"):  # The tracer's would land among the table's rows.
                names: dict[str, Any] = {"input_names": ["x"], "output_names": ["y"]}
                torch.onnx.export(peer, (x,), file, **names, opset_version=17, dynamo=False)
            feeds = {"x": x.to(bench.where)}
            want = peer.to(bench.where, torch.float64)(feeds["x"] if name == "minilm" else feeds["x"].double())
            # Seeded weights magnify rounding: at full size, halves put resnet50 out by about 2e-2.
            for precision, tolerance in (("float32", 1e-4), ("float16", 5e-2)):
                model = tw.compile(file.getvalue(), "cuda", device=bench.device, precision=precision)
                run = functools.partial(model.run, feeds, model.run(feeds, "device"))
                ours = bench.median(functools.partial(bench.wall, run))
                dtype = getattr(torch, precision)
                theirs = _fastest(bench, peer.to(dtype), feeds["x"] if name == "minilm" else feeds["x"].to(dtype))
                label = f"{name} {precision}, batch {batch}"
                aim = 1.0 if batch == 1 else 0.7
                bench.report(label, ours, theirs, model.run(feeds)["y"], want, tolerance, aim)


def _fastest(bench: Bench, peer: Any, x: Any) -> float:
    times = []
    for form in (torch.contiguous_format, torch.channels_last)[: 1 + (x.ndim == 4)]:
        eager = functools.partial(peer.to(memory_format=form), x.contiguous(memory_format=form))
        times.append(bench.median(functools.partial(bench.wall, eager)))
        with contextlib.suppress(RuntimeError):  # Not every model can be captured.
            times.append(bench.median(functools.partial(bench.wall, bench.graphed(eager))))
    return min(times)


PARTS = {
    "grouped": convolutions,
    "int8": convolutions,
    "depthwise": convolutions,
    "deformable": deformable,
    "models": models,
}


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("parts", nargs="*", metavar="PART")
    parser.add_argument("--device", default="0", help="an index, or 'emulated'")
    arguments = parser.parse_args()
    if not set(arguments.parts) <= PARTS.keys():
        parser.error(f"the parts are {', '.join(PARTS)}")
    if arguments.device != "emulated" and not torch.cuda.is_available():
        sys.exit("PyTorch finds no CUDA device; this benchmark needs a GPU, and a CUDA build of PyTorch")
    bench = Bench(arguments.device)
    if bench.is_real:
        torch.cuda.set_device(bench.where)
    torch.manual_seed(0)
    torch.backends.cudnn.benchmark = True
    torch.backends.cudnn.allow_tf32 = torch.backends.cuda.matmul.allow_tf32 = False
    print(f"{torch.cuda.get_device_name() if bench.is_real else 'No GPU: emulated'}, PyTorch {torch.__version__}\n")
    print("| | ours, µs | PyTorch, µs | speed | aim | error |\n| --- | --: | --: | --: | --- | --: |")
    with torch.no_grad():
        for part in arguments.parts or PARTS:
            PARTS[part](bench, part)
    if bench.is_wrong:
        sys.exit("some results were wrong")


if __name__ == "__main__":
    main()
