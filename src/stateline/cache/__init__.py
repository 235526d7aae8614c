"""The arena as the host sees it: where things lie in a page, who holds which, and what is kept."""
