"""The `c99` target: portable C, built by the system's compiler and run on one thread."""
