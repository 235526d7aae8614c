"""The batch-invariant backends: a token's result depends on its own sequence alone.

Floating-point sums depend on their order. Here the order of every sum is fixed by the model and by
positions in the sequence, and never by the step that happens to compute it.
"""
