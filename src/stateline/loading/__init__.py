"""Finds a model's files, in a folder or on the hub, and fills its weights from them.

`files` and `hub` need no torch, so the frontend uses them too. `loader` is where loading starts.
"""
