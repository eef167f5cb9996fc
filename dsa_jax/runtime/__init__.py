"""The device's side of an engine: its programs, its state and its memory."""
