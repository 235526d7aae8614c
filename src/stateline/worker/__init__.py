"""Runs planned steps on one device."""
