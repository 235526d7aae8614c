"""Gives a worker's memory back while it sleeps, and takes it again at the same addresses."""
