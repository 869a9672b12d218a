"""How large a model may be. Each limit is well above real models, and keeps a hostile file from taking the machine."""

OLDEST_OPSET, NEWEST_OPSET = 7, 29
MOST_NODES = 200_000
MOST_AXES = 16
MOST_NESTING = 32
MOST_UNROLLED = 10_000
"""The tensors that a loop may make, if it has to be unrolled."""
MOST_FOLDED = 1 << 29
"""The elements by which operators on constants may outgrow those constants, in the whole model."""
