"""What users ask for, checked: `LLM`'s arguments, the engine's config, and plug-ins' names."""
