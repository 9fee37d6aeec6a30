"""Watches the Python that Dynamo does not trace, as it runs on fake tensors, and records what it reads.

`frames` follows the instructions. `accesses` and `calls` work out what each one reads, and note that in
`reads`. Those become `facts`, which the rule `untraced_code` guards, and `cache_checks` keeps beside a graph
in AOTAutograd's cache.
"""
