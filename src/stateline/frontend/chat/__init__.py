"""Renders conversations through a chat template."""
