"""Products of data that is rounded to int8 with weights that are quantised in blocks, summed in integers.

`rewrites.py` finds them and packs their weights, `panels.py` says how those lie in memory, `product.py` has the
computes, and `template.py` their schedule.
"""
