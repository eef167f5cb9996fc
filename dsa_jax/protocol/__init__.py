"""The APIs that front ends speak. `dialects` lists them, and `events` is what they all render."""
