"""Qualcomm Adreno GPUs, which read images through a cache that buffers do not get."""
