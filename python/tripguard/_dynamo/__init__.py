"""The glue to Dynamo. `compiles` follows a miss through the parts, and is the place to start reading."""
