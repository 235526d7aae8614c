"""Speculative decoding: proposers make drafts, and the rejection sampler verifies them."""
