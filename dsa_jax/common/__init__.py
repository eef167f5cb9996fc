"""Plumbing that every layer may use: argument checks, files and progress bars."""
