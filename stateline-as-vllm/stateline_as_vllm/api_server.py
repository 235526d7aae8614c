"""`python -m vllm.entrypoints.openai.api_server`, which is `vllm serve`."""

import sys

from stateline.cli import main

if __name__ == "__main__":
    main(["serve", *sys.argv[1:]])
