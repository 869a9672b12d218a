"""What it takes to run a compiled model. Nothing here imports the compiler."""
