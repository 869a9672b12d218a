"""The sizes that kernels and the runtime must agree on for a state that grows in place."""

TILE = 16
"""How many positions lie side by side in a tiled state."""
CHUNK = 32
"""Attention reads this many positions at a time, so a state has room for a whole number of chunks."""
