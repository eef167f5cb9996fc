"""Chooses each layer's sparse role from what the dense model attends to.

`run.calibrate` is the entry point. `text` builds a passage with planted facts, `trials` runs it
through the model with the device programs in `probes`, and `roles` turns the results into a plan.
"""
