"""Compiles again only when the kernels would differ. docs/recompiles.md has what users see.

An entry whose graph equals one that is compiled *shares* its code (`sharing`). Where stock would give up on a
function, each source whose value keeps changing is *generalised*: the entry no longer guards that value
(`numbers`, `strings`, `containers`). `limits` decides how far past stock's limit a function may go.
"""
