"""Between the user's text and the engine's token ids. Nothing here steps the engine."""
