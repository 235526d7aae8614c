"""Finds a model's files, in a folder or on the hub, and fills its weights from them."""
