"""Guards the CUDA graphs that a program captures itself. Only `enable(cuda_graphs=True)` loads it."""
