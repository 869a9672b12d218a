"""`SessionOptions` and `RunOptions`. Most of their members steer ONNX Runtime's own work, and are only kept."""

from __future__ import annotations

import enum
from collections.abc import Sequence
from dataclasses import dataclass, field
from typing import Any


class GraphOptimizationLevel(enum.IntEnum):
    ORT_DISABLE_ALL = 0
    ORT_ENABLE_BASIC = 1
    ORT_ENABLE_EXTENDED = 2
    ORT_ENABLE_LAYOUT = 3
    ORT_ENABLE_ALL = 99


class ExecutionMode(enum.IntEnum):
    ORT_SEQUENTIAL = 0
    ORT_PARALLEL = 1


class ExecutionOrder(enum.IntEnum):
    DEFAULT = 0
    PRIORITY_BASED = 1
    MEMORY_EFFICIENT = 2


@dataclass
class Additions:
    """What has been added to a `SessionOptions` that changes the model itself."""

    sizes_by_name: dict[str, int] = field(default_factory=dict)
    sizes_by_denotation: dict[str, int] = field(default_factory=dict)
    """Its keys are in lower case, since ONNX Runtime ignores a denotation's case."""
    initializers: dict[str, Any] = field(default_factory=dict)
    """Each is an `OrtValue`, of ours or of the real package."""
    files: dict[str, bytes] = field(default_factory=dict)
    """The contents of files of external weights, by their locations."""
    custom_libraries: list[str] = field(default_factory=list)


@dataclass(slots=True, eq=False)
class SessionOptions:
    intra_op_num_threads: int = 0
    inter_op_num_threads: int = 0
    graph_optimization_level: GraphOptimizationLevel = GraphOptimizationLevel.ORT_ENABLE_ALL
    execution_mode: ExecutionMode = ExecutionMode.ORT_SEQUENTIAL
    execution_order: ExecutionOrder = ExecutionOrder.DEFAULT
    enable_cpu_mem_arena: bool = True
    enable_mem_pattern: bool = True
    enable_mem_reuse: bool = True
    enable_profiling: bool = False
    profile_file_prefix: str = "onnxruntime_profile_"
    optimized_model_filepath: str = ""
    log_severity_level: int = -1
    log_verbosity_level: int = 0
    logid: str = ""
    use_deterministic_compute: bool = False
    use_per_session_threads: bool = True
    additions: Additions = field(default_factory=Additions, init=False, repr=False)
    _entries: dict[str, str] = field(default_factory=dict, init=False)

    def add_session_config_entry(self, key: str, value: str, /) -> None:
        self._entries[key] = value

    def get_session_config_entry(self, key: str, /) -> str:
        return _entry(self._entries, key)

    def add_free_dimension_override_by_name(self, name: str, size: int, /) -> None:
        self.additions.sizes_by_name[name] = size

    def add_free_dimension_override_by_denotation(self, denotation: str, size: int, /) -> None:
        self.additions.sizes_by_denotation[denotation.lower()] = size

    def add_initializer(self, name: str, value: Any, /) -> None:
        self.additions.initializers[name] = value

    def add_external_initializers(self, names: Sequence[str], values: Sequence[Any], /) -> None:
        self.additions.initializers.update(zip(names, values, strict=True))

    def add_external_initializers_from_files_in_memory(
        self, names: Sequence[str], buffers: Sequence[Any], lengths: Sequence[int], /
    ) -> None:
        for name, buffer, length in zip(names, buffers, lengths, strict=True):
            self.additions.files[name] = bytes(memoryview(buffer).cast("B")[:length])

    def register_custom_ops_library(self, path: str, /) -> None:
        self.additions.custom_libraries.append(path)


@dataclass(slots=True, eq=False)
class RunOptions:
    terminate: bool = False
    only_execute_path_to_fetches: bool = False
    log_severity_level: int = -1
    log_verbosity_level: int = 0
    logid: str = ""
    _entries: dict[str, str] = field(default_factory=dict, init=False)

    def add_run_config_entry(self, key: str, value: str, /) -> None:
        self._entries[key] = value

    def get_run_config_entry(self, key: str, /) -> str:
        return _entry(self._entries, key)


def _entry(entries: dict[str, str], key: str) -> str:
    if key not in entries:
        raise RuntimeError(f"the options have no configuration entry {key!r}")  # Callers catch this very class.
    return entries[key]
