"""The `cpu` backend: its templates, and a code generator that goes through LLVM. `plugin.py` registers them."""
