"""`tw.compile` and `tw.build`. `pipeline` has the steps from a graph to a model, top to bottom."""
