"""Turns the guards that Dynamo builds for an entry into the engine's tree. `recording` is the way in."""
