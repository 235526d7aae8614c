"""Holds output to a grammar. llguidance is imported only once a request has one."""
