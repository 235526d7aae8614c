"""Between users' text and the engine's token ids. Nothing here steps the engine.

`input_processor` turns prompts into requests, and `output_processor` fills in their results.
"""
