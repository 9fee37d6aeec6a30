"""What the engine and the library know of PyTorch's tensors and thread state. None of it needs Dynamo."""
