"""Keeps some weights in host memory, and fetches them as they are needed."""
