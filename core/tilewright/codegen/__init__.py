"""Code generators: from flat kernels and a Plan to what a device runs."""
