"""Turns hidden states into tokens and log-probabilities."""
