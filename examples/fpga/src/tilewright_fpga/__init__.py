"""The targets `sdaccel` and `aocl_sw_emu`: OpenCL kernels of one work-item, whose loops an FPGA pipelines."""
