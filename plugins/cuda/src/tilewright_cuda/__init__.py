"""The `cuda` target: CUDA C compiled by NVRTC, and run through pycuda or on the CPU."""
