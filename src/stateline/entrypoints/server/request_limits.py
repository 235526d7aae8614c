"""What one request may ask for. docs/serving.md states each."""

HEAD_BYTES = 64 * 2**10  # the URL and the headers together
HEAD_SECONDS = 20  # from their first byte to their last
IDLE_SECONDS = 75  # longer than clients keep a connection, or a request could meet its close
PIPELINED_REQUESTS = 64  # sent on one connection ahead of their replies

BODY_BYTES = 32 * 2**20
BODY_SECONDS = 300
BODY_STALL_SECONDS = 20
UPLOAD_MEMORY_BYTES = 64 * 2**20  # of all bodies not yet parsed; the rest go to temporary files
UPLOAD_BYTES = 2**30  # of all those bodies, in memory or in files
LARGE_BODY_BYTES = 2**20
LARGE_BODIES = 2  # that are parsed and tokenised at once

JSON_NESTING = 100
JSON_VALUES = 2**21
JSON_NON_NUMBERS = 2**19  # strings, keys, arrays and objects, which cost far more than numbers

CHOICES = 128
PROMPTS = 2048
SEQUENCES = 4096  # prompts times choices
PROMPT_LOGPROBS = 2**24  # over all prompts and choices; each takes some 100 bytes of memory
STOP_STRINGS = 256
STOP_CHARACTERS = 8192  # of all the stop strings together
LISTED_TOKEN_IDS = 4096  # in stop_token_ids, and in logit_bias
ALLOWED_TOKEN_IDS = 2**16
DETOKENIZED_TOKENS = 2**20
MESSAGES = 16384
TOOLS = 1024
NAMESPACE_CHARACTERS = 1024  # of its name, which each of its tools repeats

IMAGE_BYTES = 32 * 2**20  # fetched or read; a data URL counts towards the body
FETCH_SECONDS = 10  # for all of a request's images
REDIRECTS = 5

# For the routes that load adapters.
ADAPTERS = 1024
ADAPTER_CHARACTERS = 4096  # of a name or a path
