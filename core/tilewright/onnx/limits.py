"""How large a model may be. Each limit is well above real models, and keeps a hostile file from taking the machine."""

OLDEST_OPSET = 7
NEWEST_OPSET = 29
MOST_NODES = 200_000
MOST_AXES = 16
MOST_NESTING = 32
MOST_UNROLLED = 10_000
"""How many tensors a loop may make, if it has to be unrolled."""
MOST_FOLDED = 1 << 29
"""By how many elements the results of operators on constants may exceed their inputs, in the whole model."""
