"""Raises the limit on open files. Each connection is one, and many systems allow only 1,024."""

import resource
from contextlib import suppress

_WANTED = 65_535  # as in vLLM


def allow_many_connections() -> None:
    soft, hard = resource.getrlimit(resource.RLIMIT_NOFILE)
    wanted = _WANTED if hard == resource.RLIM_INFINITY else min(hard, _WANTED)
    if 0 <= soft < wanted:
        with suppress(ValueError):  # macOS may have a lower ceiling than it reports
            resource.setrlimit(resource.RLIMIT_NOFILE, (wanted, hard))
