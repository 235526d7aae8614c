"""Turns users' prompts into the engine's requests, and its token ids back into text.

On the way in, `prompts` or `chat` tokenises, and `input_processor` validates and calls the model's
`preprocess`. On the way out, `output_processor` adds each of the engine's outputs to its
`request_state`, which runs the `detokenizer`. Nothing here steps the engine.
"""
