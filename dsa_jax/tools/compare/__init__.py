"""Measures what a user's settings change, against the exact model and on their own prompts.

`run.compare` is the entry point, and `report` holds the result.
"""

# The defaults are here, where the command line can read them without importing JAX.
MAX_TOKENS, MAX_PROMPTS = 64, 8
