"""The `opencl` target. A plugin for one maker's devices builds on `tilewright_opencl.api`."""
