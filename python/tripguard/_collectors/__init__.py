"""`explain()`, the profile and the audit. `misses` hears of each compile, and tells the `observers`."""
