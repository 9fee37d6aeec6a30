"""Finds what Python code can read when it runs outside Dynamo's trace, as it does while a backend traces.

`reads` takes the loads and stores out of one function's bytecode. `walk` follows those through the live
objects, and gives a `paths.Fact` for each value that it meets. `running` watches a call, for code that no
object leads to.
"""
