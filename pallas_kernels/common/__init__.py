"""Argument checks, array helpers, back-end dispatch and launch code that operations share."""
