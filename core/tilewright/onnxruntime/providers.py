"""Chooses among the execution providers that a caller lists. Two stand for targets, and the rest are skipped."""

import importlib.metadata
import warnings
from collections.abc import Mapping, Sequence
from typing import Any

from tilewright.errors import Error
from tilewright.onnxruntime.errors import InvalidArgument, catchable
from tilewright.runtime.options import Options

CPU = "CPUExecutionProvider"
CUDA = "CUDAExecutionProvider"
_AZURE = "AzureExecutionProvider"
"""It runs no standard operator, and many callers list it only because ONNX Runtime's usual build offers it first."""

ProviderList = Sequence[str | tuple[str, Mapping[Any, Any]]]
Providers = dict[str, dict[str, str]]
"""Providers by name in order of preference, each with its options."""


def get_all_providers() -> list[str]:
    return [CUDA, CPU]


def get_available_providers() -> list[str]:
    return [CPU] if _obstacle_to_cuda({}) else [CUDA, CPU]


def get_device() -> str:
    return "GPU" if CUDA in get_available_providers() else "CPU"


def choose_providers(
    providers: ProviderList | None, options: Sequence[Mapping[Any, Any]] | None, compile_options: Mapping[str, Any]
) -> Providers:
    """Return the listed providers that are available, and then the CPU. Each one that is skipped gets a warning."""
    chosen: Providers = {}
    for name, settings in _listed(providers, options).items():
        if name == CUDA:
            obstacle = _obstacle_to_cuda({"device": settings.get("device_id"), **compile_options})
        else:
            obstacle = None if name in (CPU, _AZURE) else f"tilewright has {CPU} and {CUDA}; choose others with target="
        if obstacle is not None:
            warnings.warn(f"provider '{name}' is not available, so it is skipped: {obstacle}", stacklevel=3)
        elif name != _AZURE:
            chosen[name] = {"device_id": "0", **settings} if name == CUDA else {}
    chosen.setdefault(CPU, {})
    return chosen


def implied_options(providers: Providers) -> dict[str, Any]:
    """Return the options of `tw.compile` that the first of the chosen providers stands for."""
    name, settings = next(iter(providers.items()))
    return {"target": "cuda", "device": settings["device_id"]} if name == CUDA else {"target": "cpu"}


def _listed(providers: ProviderList | None, options: Sequence[Mapping[Any, Any]] | None) -> Providers:
    if providers is None:
        return {}
    if isinstance(providers, str):
        providers = [providers]
    if not isinstance(providers, Sequence):
        raise catchable(InvalidArgument, f"providers must be a list such as ['{CPU}'], got {providers!r}")
    pairs: list[Any] = [(each, {}) if isinstance(each, str) else each for each in providers]
    if options is not None:
        if not isinstance(options, Sequence) or len(options) != len(providers):
            raise catchable(InvalidArgument, "provider_options must be a list with a dict for each of the providers")
        pairs = [*zip(providers, options, strict=True)]
    listed: Providers = {}
    for pair in pairs:
        match pair:
            case (str(name), Mapping() as settings):
                listed.setdefault(name, {str(key): str(value) for key, value in settings.items()})
            case _:
                raise catchable(InvalidArgument, f"a provider must be a name, or a name and a dict; got {pair!r}")
    return listed


def _obstacle_to_cuda(compile_options: Mapping[str, Any]) -> str | None:
    """Say why a model that is compiled with these options cannot use CUDA, or return None if it can."""
    target = compile_options.get("target", "cuda")
    if str(target).partition(":")[0] != "cuda":
        return f"the target is '{target}'"
    # Asking the registry would import the compiler, on every start of a program that merely prefers a GPU.
    if not importlib.metadata.entry_points(group="tilewright", name="cuda"):
        return "the plugin tilewright-cuda is not installed"
    from tilewright.dispatch import plugins

    try:
        plugins.installed().resolve(Options.checked(target, device=compile_options.get("device")))
    except Error as problem:
        return str(problem)
    return None
