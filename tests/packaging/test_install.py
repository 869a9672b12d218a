"""Each distribution builds, and a user's install outside the checkout runs a model. tox runs this on its own."""

import ast
import json
import os
import re
import shutil
import subprocess
import sys
import tarfile
import zipfile

import pytest
from projects import FOLDERS, PLUGINS, ROOT, project, requirements

ON_OPENCL = ("mali", "intel_graphics", "adreno")
PROVIDERS = {"cuda": "cuda_bindings", "google": "protobuf"}
"""The distributions that are not named as their modules are."""

SMALL_MODEL = """
import numpy as np, onnx, onnx.parser, onnx.reference, sys, tilewright as tw
model = onnx.parser.parse_model('''<ir_version: 9, opset_import: ["": 17]>
    net (float[n, 3, 9, 9] x, float[5, 3, 3, 3] w) => (float[n, 5, 7, 7] y) { a = Conv(x, w)  y = Relu(a) }''')
rng = np.random.default_rng(0)
feeds = {"x": rng.standard_normal((2, 3, 9, 9), "f"), "w": rng.standard_normal((5, 3, 3, 3), "f")}
got = tw.compile(model, sys.argv[1], device="emulated").run(feeds)["y"]
np.testing.assert_allclose(got, onnx.reference.ReferenceEvaluator(model).run(None, feeds)[0], atol=1e-4)
"""
RECITER = """
import pathlib, sys
sys.path.append(sys.argv[1])
import seeded_models
seeded_models.write_reciter(pathlib.Path("reciter"), "Hi!")
"""


def pytest_generate_tests(metafunc):
    if "plugin" in metafunc.fixturenames:
        metafunc.parametrize("plugin", PLUGINS if metafunc.config.getoption("--full") else ["arm_cpu"])


def run(*command, **options):
    done = subprocess.run(command, capture_output=True, text=True, **options)
    assert done.returncode == 0, done.stdout + done.stderr
    return done.stdout


@pytest.fixture(scope="module")
def clone(tmp_path_factory):
    """A repository that holds the working tree."""
    copy = tmp_path_factory.mktemp("clone") / "source"
    ignored = shutil.ignore_patterns(
        ".git", ".tox", ".venv", ".*_cache", "pytest-cache-*", "__pycache__", "build", "models"
    )
    shutil.copytree(ROOT, copy, ignore=ignored)
    for arguments in (["init"], ["add", "."], ["commit", "-m", "copy"]):
        run("git", "-c", "user.name=test", "-c", "user.email=test@example.com", *arguments, cwd=copy)
    return copy


@pytest.fixture(scope="module")
def built(clone, tmp_path_factory):
    """Each project's sdist, and the wheel that is built from that."""
    found = {}
    for name, folder in FOLDERS.items():
        dist = tmp_path_factory.mktemp(name)
        run(sys.executable, "-m", "build", "--no-isolation", "--outdir", dist, clone / folder)
        found[name] = *dist.glob("*.tar.gz"), *dist.glob("*.whl")
    return found


def package(name):
    return project(name)["name"].replace("-", "_")


@pytest.mark.parametrize("name", FOLDERS)
def test_a_distribution_is_whole_typed_and_licensed(built, clone, name):
    sdist, wheel = built[name]
    source = clone / ("core" if name == "core" else f"{FOLDERS[name]}/src")
    files = zipfile.ZipFile(wheel).namelist()
    own = {file for file in files if ".dist-info/" not in file}
    assert own == {str(path.relative_to(source)) for path in source.rglob("*") if path.is_file()}
    assert f"{package(name)}/py.typed" in own
    assert any(file.endswith("/LICENSE") for file in files)
    with tarfile.open(sdist) as archive:
        assert {"README.md", "LICENSE"} <= {file.partition("/")[2] for file in archive.getnames()}


@pytest.mark.parametrize("name", FOLDERS)
def test_all_that_a_wheel_imports_is_declared_with_a_bound(built, name):
    imported = set()
    with zipfile.ZipFile(built[name][1]) as wheel:
        for file in (file for file in wheel.namelist() if file.endswith(".py")):
            for node in ast.walk(ast.parse(wheel.read(file))):
                if isinstance(node, ast.Import):
                    imported |= {alias.name.partition(".")[0] for alias in node.names}
                elif isinstance(node, ast.ImportFrom):
                    imported.add(node.module.partition(".")[0])
    needed = {PROVIDERS.get(module, module) for module in imported - sys.stdlib_module_names - {package(name)}}
    assert [each for each in requirements(name) if not re.search("[>~=]=", each)] == []
    assert needed <= {re.match(r"[\w-]+", each)[0].replace("-", "_") for each in requirements(name)}


@pytest.mark.parametrize("source", ["wheel", "git"])
def test_the_core_runs_a_model_alone_and_with_a_plugin_that_can_be_removed(tmp_path, clone, built, source, plugin):
    def requirement(name):
        repository = clone.as_uri().replace("file://", "git+file://localhost")  # Older pips want a host.
        url = built[name][1].as_uri() if source == "wheel" else f"{repository}#subdirectory={FOLDERS[name]}"
        return f"{project(name)['name']}{'[emulator]' * (name == 'opencl')} @ {url.removesuffix('#subdirectory=.')}"

    def targets():
        return {each["target"] for each in json.loads(run(scripts / "tilewright", "targets", "--json", **bare))}

    run(sys.executable, "-m", "venv", tmp_path / "env")
    scripts = tmp_path / "env" / "bin"
    bare = {"cwd": tmp_path, "env": {"PATH": str(scripts), "HOME": str(tmp_path)}}  # No compiler is in reach.
    run(scripts / "pip", "install", "--quiet", requirement("core"))
    shutil.copy(clone / "examples" / "resnet18.py", tmp_path)
    assert "relative error" in run(scripts / "python", "resnet18.py", "model.onnx", **bare)
    assert "median" in run(scripts / "tilewright", "bench", "model.onnx", "--seconds", "0", **bare)
    assert targets() == {"cpu", "reference"}

    # In the READMEs' order: pip 23.2 finds a requirement with an extra only if it comes before those that need it.
    needed = ["opencl", plugin] if plugin in ON_OPENCL else [plugin]
    run(scripts / "pip", "install", "--quiet", *map(requirement, needed))
    if plugin == "llm":
        run(scripts / "python", "-c", RECITER, clone / "plugins/llm/tests", **bare)
        assert run(scripts / "tilewright", "chat", "reciter", input="Hello\n", **bare) == "Hi!\n"
    else:
        assert targets() == {"cpu", "reference", *needed}
        with_tools = bare | {"env": bare["env"] | {"PATH": f"{scripts}:{os.environ['PATH']}"}}  # For the emulators.
        target = "arm_cpu:cortex-a53" if plugin == "arm_cpu" else plugin
        run(scripts / "python", "-c", SMALL_MODEL, target, **with_tools)

    run(scripts / "pip", "uninstall", "--quiet", "--yes", project(plugin)["name"])
    assert targets() == {"cpu", "reference", *needed[:-1]}
    assert "chat" not in run(scripts / "tilewright", "--help", **bare)
    shutil.rmtree(tmp_path / "env")
