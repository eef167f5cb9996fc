"""Draft models for speculative decoding: DFlash, and Domino on top of it."""
