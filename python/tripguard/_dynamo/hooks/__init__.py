"""Every place where Tripguard attaches to PyTorch, and the only code that patches it.

`manifest` is the table of those places, and `features` lists what needs them. `patches` attaches through a
row. Importing this package does not import PyTorch. See docs/internals/porting.md for a new release.
"""
