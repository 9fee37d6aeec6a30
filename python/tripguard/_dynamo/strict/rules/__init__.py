"""One protection a file, each listed in `hooks.features.RULES`. The files that are not listed are helpers."""
