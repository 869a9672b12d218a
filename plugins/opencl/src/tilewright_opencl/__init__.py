"""The `opencl` target. A plugin for one maker's GPUs builds on `backend.opencl_backend` and `target.OpenCLTarget`."""
