"""Adapters for other people's tools. Each needs its own extra."""
