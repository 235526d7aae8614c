"""`stateline plan`: what a model will need on GPUs, from its config alone."""
