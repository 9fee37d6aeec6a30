"""Keeps the misses that only strict guards cause from harming the code that stock would run.

Dynamo's answers to a miss are permanent: it counts the miss towards its limits, makes shapes dynamic, and may
give up on the function. Stock never sees a strict miss, and so never pays. So what is compiled for one is a
*variant* of the entry that stock would have run, its *original*. All that is compiled while a variant runs is
a variant too, though an entry that owes nothing to the change serves other callers as well.
"""
