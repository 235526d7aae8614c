"""Speculative decoding: the proposers that make drafts."""
