"""The names that plugins may use: pinned, documented, and light where a loader needs them."""

import ast
import functools
import importlib
import inspect
import pkgutil
import re

import pytest

import tilewright as tw
from support import ROOT, run_python
from tilewright import plugin
from tilewright.dispatch import plugins
from tilewright.plugin.backend import Finding

VERSION_1 = {
    "backend": "Codegen Finding GPUTarget Options",
    "c": "Dialect LoopFacts print_kernel",
    "cpu": "BatchMatmul Conv Dense Depthwise Product TASKS_PER_THREAD Winograd",
    "gpu": """Int8 Narrow NarrowInt8 Pool Product ProductTemplate RegisterTiles SharedDepthwise Side Stencil Tiled
        Vector as_gpu busy_threads finisher in_registers most_threads staged thread_tiles threads_knob unroll_short""",
    "ir": "Buffer DOT4 FlatKernel Grid Intrinsic Size Texture ceil_div loads ravel typical unravel volume walk",
    "llvm": "Builder LLVMCodegen Value VectorIntrinsic compile_module",
    "native": "Context ENTRY NativeExecutable POOL_OBJECT ZEROS_REACH cache_bytes family host_processor",
    "onnx": "Node converter",
    "runtime": """Array Artifact Device DeviceArray DeviceExecutable Executable KernelCall KernelTime Outputs Plan
        Request Sizes Stale memory_bytes processor_name""",
    "templates": """Convolution Knobs WinogradTiles channels_last even_tile expand inline require_halves
        require_winograd winograd_tile_sizes""",
}
"""To take a name away is to make a new version."""
ADDED_IN_VERSION_2 = {
    "cpu": "Encoding MicroKernel RegisterTile multiply_add",
    "front_end": "FileWithSettings FrontEnd ModelFile ReadOptions Source lazy_constant",
    "graph": "Chain Const Match Number OneOf Op Value rewrite",
    "native": "FrameLayout RunFrame",
    "onnx": "read_onnx",
    "gpu": "Contraction cost_of_adding_slices estimate_for_any_rows occupied_threads",
    "templates": "require_float16 unroll_and_vectorize",
}


def documented(module):
    section = (ROOT / "docs/plugins.md").read_text().split(f"### `{module}`")[1].split("\n#")[0]
    return {name for cell in re.findall(r"^\| (`.*?) \|", section, re.MULTILINE) for name in re.findall(r"\w+", cell)}


def test_the_public_names_are_pinned_and_each_is_documented():
    assert plugins.INTERFACE == 2
    modules = {module.name for module in pkgutil.iter_modules(plugin.__path__)}
    assert modules == VERSION_1.keys() | ADDED_IN_VERSION_2.keys()
    for name in modules:
        module = importlib.import_module(f"tilewright.plugin.{name}")
        pinned = {*VERSION_1.get(name, "").split(), *ADDED_IN_VERSION_2.get(name, "").split()}
        assert set(module.__all__) == pinned == documented(module.__name__)
        assert {name for name in [*vars(module), *pinned] if name[0] != "_" and hasattr(module, name)} == pinned


def test_so_are_those_of_the_opencl_plugin():
    source = (ROOT / "plugins/opencl/src/tilewright_opencl/api.py").read_text()
    names = set(ast.literal_eval(source.partition("__all__ = ")[2]))
    assert names == {"OpenCLC", "OpenCLTarget", "opencl_backend"} == documented("tilewright_opencl.api")


def test_a_registry_only_takes_additions():
    public = {name for name in dir(tw.Registry(None, "mine")) if not name.startswith("_")}
    assert public == {
        "add_backend", "add_converters", "add_former_names", "add_front_end", "add_micro_kernels", "add_operators",
        "add_rewrites", "add_templates", "add_templates_lazily",
    }  # fmt: skip


@pytest.mark.parametrize(
    ("message", "detail", "remedy"),
    [("it failed (a; b); mend it", "it failed (a; b)", "mend it"), ("mend it", "it cannot be used", "mend it")],
)
def test_a_finding_of_an_error_is_missing_and_has_its_advice(message, detail, remedy):
    def look():
        raise tw.Error(message)

    assert Finding.of("tool", look) == ("tool", detail, remedy)
    assert Finding.of("tool", lambda: "version 2") == ("tool", "version 2", None)


def test_no_plugin_reaches_an_internal_through_tw():
    """import-linter sees imports, and not attributes."""
    files = [*ROOT.glob("plugins/*/src/*/*.py"), *ROOT.glob("examples/*/src/*/*.py")]
    text = "".join(path.read_text() for path in files)
    assert {"Template", "Error"} < set(re.findall(r"\btw\.(\w+)", text)) <= set(tw.__all__)
    assert set(re.findall(r"\btw\.ops\.(\w+)", text)) <= set(tw.ops.__all__)


@pytest.mark.parametrize(("module", "allowed"), [("runtime", set()), ("native", {"llvmlite"})])
def test_a_loader_imports_no_compiler(module, allowed):
    loaded = run_python(f"import sys, tilewright.plugin.{module}; print(*sys.modules)").split()
    layers = {name.split(".")[1] for name in loaded if name.startswith("tilewright.")}
    assert layers == {"errors", "ir", "plugin", "runtime", "target", "version"}
    assert {"llvmlite", "onnx", "google", "pluggy"}.intersection(loaded) == allowed


def test_our_names_in_the_table_for_tvm_exist():
    rows = re.findall(r"^\| .*? \| (.*)", (ROOT / "docs/from-tvm.md").read_text(), re.MULTILINE)
    names = re.findall(r"`(tw|s|plugin)\.([\w.]+)(?:\((\w+)=\))?`", "".join(rows))
    assert len(names) > 100
    for module in VERSION_1:
        importlib.import_module(f"tilewright.plugin.{module}")
    for root, path, argument in names:
        *owners, last = path.split(".")
        owner = functools.reduce(getattr, owners, {"tw": tw, "s": tw.Schedule, "plugin": plugin}[root])
        assert hasattr(owner, last) or last in owner.__annotations__, path
        assert not argument or argument in inspect.signature(getattr(owner, last)).parameters
