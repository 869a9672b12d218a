"""The kinds of source. Each module has two functions.

`outline` runs at every start, so it reads little and imports little. `read` is a front end, and builds the graph.
"""
