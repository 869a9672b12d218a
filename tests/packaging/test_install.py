"""A user's install, outside the checkout, runs a model with no compiler on the path. tox runs this on its own."""

import shutil
import subprocess
import sys
from pathlib import Path

import pytest

ROOT = Path(__file__).parents[2]


def run(*command, **options):
    done = subprocess.run(command, capture_output=True, text=True, **options)
    assert done.returncode == 0, done.stdout + done.stderr
    return done.stdout


@pytest.mark.parametrize("source", ["wheel", "git"])
def test_an_installed_package_runs_a_model(tmp_path, source):
    copy = tmp_path / "source"
    shutil.copytree(ROOT, copy, ignore=shutil.ignore_patterns(".git", ".tox", ".venv", ".*_cache", "build", "models"))
    if source == "wheel":
        run(sys.executable, "-m", "build", "--outdir", tmp_path / "dist", copy)  # By way of the sdist.
        (requirement,) = (tmp_path / "dist").glob("*.whl")
    else:
        for arguments in (["init"], ["add", "."], ["commit", "-m", "copy"]):
            run("git", "-c", "user.name=test", "-c", "user.email=test@example.com", *arguments, cwd=copy)
        requirement = f"git+{copy.as_uri()}"
    run(sys.executable, "-m", "venv", tmp_path / "env")
    scripts = tmp_path / "env" / "bin"
    run(scripts / "pip", "install", "--quiet", requirement)
    shutil.move(copy / "examples" / "resnet18.py", tmp_path)
    shutil.rmtree(copy)

    bare = {"cwd": tmp_path, "env": {"PATH": str(scripts), "HOME": str(tmp_path)}}
    assert "relative error" in run(scripts / "python", "resnet18.py", "model.onnx", **bare)
    assert "median" in run(scripts / "tilewright", "bench", "model.onnx", "--seconds", "0", **bare)
