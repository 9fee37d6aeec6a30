"""Reports as plain data, and their text and pages. Nothing here imports PyTorch."""
