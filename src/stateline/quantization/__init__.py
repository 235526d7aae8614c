"""Weights in 8-bit floats: from a checkpoint that has them, or quantised as they load."""
