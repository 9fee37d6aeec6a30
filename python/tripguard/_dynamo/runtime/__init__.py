"""What happens on each call: PyTorch's cache entries, and the Python side of `src/dynamo`."""
