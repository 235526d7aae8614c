"""The arena as the host sees it: where things lie in a page, and who holds which pages."""
