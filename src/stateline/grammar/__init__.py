"""Structured output (guided decoding), through llguidance, which is imported on first use.

`lark` writes a request's schema or regex as a grammar, and `compiler` compiles it. Each sequence
then has a `constraint`, from which `backend` makes the bitmask of the tokens allowed next.
"""
