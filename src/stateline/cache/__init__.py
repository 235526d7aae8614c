"""The host's view of the arena: the layout of a page, who holds which, and the prefix cache.

Nothing here imports torch or knows a model. Layers declare their memory with `specs`, `layout`
cuts it into pages, and `manager` gives those to sequences.
"""
