"""Puts sources, values and failing guards into words, for Dynamo's reports and for the library alike."""
