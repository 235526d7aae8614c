"""Places ranks on the nodes of a Ray cluster."""
