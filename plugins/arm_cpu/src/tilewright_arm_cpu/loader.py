"""Opens a compiled model, on this processor or on the stand-in."""

from tilewright.runtime.artifact import Artifact
from tilewright.runtime.model import Executable
from tilewright.runtime.native import NativeExecutable
from tilewright_arm_cpu.emulator import EmulatedExecutable


def load(artifact: Artifact, device: str | None) -> Executable:
    return EmulatedExecutable(artifact) if device == "emulated" else NativeExecutable(artifact, device)
