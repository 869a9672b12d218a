"""Templates for Arm Mali GPUs. Their local memory is only the cache, so speed comes from vectors and registers."""
