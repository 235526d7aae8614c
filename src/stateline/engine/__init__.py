"""The engine: the scheduler, and the loop that sends its steps to the workers.

It sees only token ids. Start reading at `core.EngineCore.step`.
"""
