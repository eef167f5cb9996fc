"""Runs a file of requests, so that each is answered exactly once whatever stops the process."""
