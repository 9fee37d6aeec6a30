"""Tests of the engine on its own. Only the files about tensors and compiled code need PyTorch."""
