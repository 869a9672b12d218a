"""Products of data that is rounded to int8 with weights that are quantised in blocks, summed in integers.

`rewrites.py` finds them, `panels.py` says how their weights lie in memory, and `packing.py` puts them so. `product.py`
has the computes, `template.py` their schedule, and `micro_kernels.py` the instructions. `int8_precision.py`
brings the products of float models here.
"""
