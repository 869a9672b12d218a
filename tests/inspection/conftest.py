import json

import onnx
import pytest
from click.testing import CliRunner

from support import small_network
from tilewright.tools.cli import command as group
from tilewright.tools.inspection import peaks


@pytest.fixture(autouse=True)
def in_a_folder_with_a_network(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    monkeypatch.setattr(peaks, "_SECONDS", 0)
    monkeypatch.setattr(peaks, "_STREAMED_BYTES", 1 << 20)
    onnx.save(small_network(), "net.onnx")


@pytest.fixture
def command():
    """Runs a line in this process. It gives the output, parsed if it is JSON; and the message too, if it must fail."""

    def run(line, fails=False):
        done = CliRunner().invoke(group, line.split(), catch_exceptions=fails)
        assert bool(done.exit_code) == fails, done.output
        output = json.loads(done.stdout) if "--json" in line else done.stdout
        return (output, done.stderr + str(done.exception)) if fails else output

    return run
