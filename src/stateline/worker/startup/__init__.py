"""Starts a worker: chooses its device and dtypes, loads, warms up, and sizes the arena."""
