"""Who holds which part of a replica's cache, and the prefix cache that finds parts again."""
