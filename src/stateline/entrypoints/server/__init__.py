"""The API server, and `run-batch`, which answers a file of the same requests.

A request passes from `http` (or `batch`) through its API's codec in `codecs` to `generation`, which
knows no API. The output returns the same way.
"""
