"""Opens a compiled model, on this processor or on the emulator."""

from tilewright.plugin.native import NativeExecutable
from tilewright.plugin.runtime import Artifact, Executable
from tilewright_arm_cpu.emulator import EmulatedExecutable


def load(artifact: Artifact, device: str | None) -> Executable:
    return EmulatedExecutable(artifact) if device == "emulated" else NativeExecutable(artifact, device)
