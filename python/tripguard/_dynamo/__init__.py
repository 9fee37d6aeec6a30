"""The glue to Dynamo. `tripguard._compiles` follows a miss through the parts: start reading there."""
