"""The layers that models are built from. Each declares its weights and its memory in the arena.

`decoder.py` holds the forward pass, which calls each `Block` in turn.
"""
