"""Settings, checked: `LLM`'s arguments, the engine's config, config.json and plug-ins' names."""
