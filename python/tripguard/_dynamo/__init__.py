"""The only code that names the private API of PyTorch."""
