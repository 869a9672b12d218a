import functools
import os
import zlib

import numpy as np
import pytest

import tilewright as tw
from tilewright import testing

pytest.register_assert_rewrite("block_products", "exactness", "gpu_suite", "kernel_programs", "support")
os.environ["OCLGRIND_UNIFORM_WRITES"] = "1"


def pytest_addoption(parser):
    parser.addoption("--full", action="store_true", help="run the long tests and seeded sweeps")
    parser.addoption("--seeds", type=int, help="how many seeds to give each seeded test")
    parser.addoption("--update-golden", action="store_true", help="rewrite the golden files")
    parser.addoption("--device", default="emulated", help="where GPU code runs: an index, a name or 'emulated'")
    parser.addoption(
        "--on", metavar="TARGET", help="run the tests that suit any target on this emulated target instead"
    )


def pytest_configure(config):
    config.addinivalue_line("markers", "long: runs only with --full")
    config.addinivalue_line("markers", "seeds(quick, full): how many seeds to give the `seed` argument")
    config.addinivalue_line("markers", "conformance(*targets, **options): gives `case` the cases of the kit")


def pytest_collection_modifyitems(config, items):
    """With --on, only those of the core's tests remain that take a target; without --full, one in 13 of them."""
    is_full = config.getoption("--full")
    items[:] = [item for item in items if is_full or not item.get_closest_marker("long")]
    if config.getoption("--on"):
        own = [item for item in items if item.nodeid.startswith("plugins/")]
        portable = [item for item in items if item not in own and {"target", "cpu"} & set(item.fixturenames)]
        items[:] = own + portable[:: 1 if is_full else 13]


def conformance(config, *targets, samples=(1, 1), every=1, **options):
    """`samples` is a quick and a full count. A quick run takes one case in `every`. Each target has its own seed."""
    is_full, device = config.getoption("--full"), config.getoption("--device")
    for target in targets:
        seed = zlib.crc32(target.encode()) % 1000
        settings = {"device": device, "samples": samples[is_full], "seed": seed, "strict": True} | options
        for case in testing.cases(target, **settings)[slice(None) if is_full else slice(seed % every, None, every)]:
            yield pytest.param(case, id=f"{target}-{case}")


def pytest_generate_tests(metafunc):
    if marks := list(metafunc.definition.iter_markers("conformance")):
        metafunc.parametrize(
            "case", [x for mark in marks for x in conformance(metafunc.config, *mark.args, **mark.kwargs)]
        )
    if marker := metafunc.definition.get_closest_marker("seeds"):
        count = metafunc.config.getoption("--seeds") or marker.args[metafunc.config.getoption("--full")]
        metafunc.parametrize("seed", range(count))
    from support import CPU_TARGETS

    other = metafunc.config.getoption("--on")
    for name, targets in (("target", ["reference", "cpu"]), ("cpu", CPU_TARGETS)):
        if name in metafunc.fixturenames:
            metafunc.parametrize(name, [other] if other else targets)


@pytest.fixture(autouse=True)
def cache_dir(tmp_path, monkeypatch):
    monkeypatch.setenv("TILEWRIGHT_CACHE_DIR", str(tmp_path / "cache"))
    monkeypatch.delenv("TILEWRIGHT_CACHE_MB", raising=False)
    return tmp_path / "cache"


@pytest.fixture
def rng():
    return np.random.default_rng(0)


@pytest.fixture
def device(request):
    return request.config.getoption("--device")


@pytest.fixture(autouse=True)
def on_the_chosen_device(request, monkeypatch, device):
    """Tests that suit any target name no device."""
    if (other := request.config.getoption("--on")) and not request.node.nodeid.startswith("plugins/"):

        def call(function, *args, **options):
            return function(*args, **options, **({"device": device} if any(x is other for x in args) else {}))

        monkeypatch.setattr(tw, "build", functools.partial(call, tw.build))
        monkeypatch.setattr(tw, "compile", functools.partial(call, tw.compile))
