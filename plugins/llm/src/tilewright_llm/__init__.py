"""Language models on tilewright.

Names are imported when first used, because every compile and `tilewright --help` import this package.
"""

import importlib
from typing import TYPE_CHECKING

if TYPE_CHECKING:
    from tilewright_llm.context import Context, ContextFull
    from tilewright_llm.model import LanguageModel, load
    from tilewright_llm.text.reply import Reply

__all__ = ["Context", "ContextFull", "LanguageModel", "Reply", "load"]

_MODULES = {
    "Context": "context",
    "ContextFull": "context",
    "LanguageModel": "model",
    "Reply": "text.reply",
    "load": "model",
}

if not TYPE_CHECKING:

    def __getattr__(name):
        if name not in _MODULES:
            raise AttributeError(f"module '{__name__}' has no attribute '{name}'")
        return getattr(importlib.import_module(f"{__name__}.{_MODULES[name]}"), name)

    def __dir__():
        return __all__
