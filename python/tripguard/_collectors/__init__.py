"""Collects data for `explain()`, profiles and audits. `misses` passes each compile to the `observers`."""
