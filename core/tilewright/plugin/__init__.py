"""The plugin interface. With `tw.*`, `tw.ops` and `tilewright.testing`, its modules are all that a plugin may import.

They only re-export, and docs/plugins.md describes each name. This one is empty, so that a loader imports no compiler.
"""
