"""Reads what PyTorch's run-time wrappers would do around a graph into a plan, which `src/plan` runs."""
