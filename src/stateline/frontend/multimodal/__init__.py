"""Reads images, and prepares them for a model's encoder."""
