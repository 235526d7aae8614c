"""What a model will need on GPUs, from its config alone."""
