"""Questions about Python objects that the glue to Dynamo and the library both ask. None runs users' code."""
