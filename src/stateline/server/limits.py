"""What one request may ask for. docs/serving.md states each."""

BODY_BYTES = 32 * 2**20
JSON_NESTING = 100
CHOICES = 128
PROMPTS = 2048
SEQUENCES = 4096  # prompts times choices
PROMPT_LOGPROBS = 2**24  # over all prompts and choices; each takes some 100 bytes of memory
STOP_STRINGS = 256
STOP_CHARACTERS = 8192  # of all the stop strings together
LISTED_TOKEN_IDS = 4096  # in stop_token_ids, and in logit_bias
MESSAGES = 16384
TOOLS = 1024
IMAGE_BYTES = 32 * 2**20  # fetched or read; a data URL counts towards the body
FETCH_SECONDS = 10  # for all of a request's images
REDIRECTS = 5
