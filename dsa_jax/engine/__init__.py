"""The host's side of an engine: requests, scheduling, pages, and the loop that runs steps."""
