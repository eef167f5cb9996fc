"""The scheduler on the host, and the jitted steps that it feeds."""
