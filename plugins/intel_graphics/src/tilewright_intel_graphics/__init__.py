"""Templates for Intel GPUs, whose sub-groups can read one another's registers."""
