"""A program that compiles the grammar on its standard input, to show that doing so is safe.

llguidance's own limits let some grammars take minutes, and a long chain of rules overflows its
stack. A thread can't be stopped and a crash would end the engine, so each is tried here first.
This file is run by its path and imports nothing of Stateline's, so that it starts at once.
"""

import resource
import signal
import sys
import threading

from llguidance import LLMatcher, LLTokenizer

_STACK_BYTES = 2**20  # less than any thread of the engine has


def compile_grammar(definition: str) -> None:
    """Errors are left for the engine, which has the real tokenizer, to report."""
    matcher = LLMatcher(LLTokenizer("byte"), definition, log_level=0)
    matcher.compute_bitmask()
    if matcher.is_error():  # it may only have stopped at a special token, which this passes over
        LLMatcher.validate_grammar(definition)


if __name__ == "__main__":
    seconds, memory_mib = map(int, sys.argv[1:])
    signal.alarm(seconds)
    resource.setrlimit(resource.RLIMIT_CORE, (0, 0))
    if sys.platform == "linux":
        resource.setrlimit(resource.RLIMIT_DATA, (memory_mib << 20, memory_mib << 20))
    threading.stack_size(_STACK_BYTES)
    threading.Thread(target=compile_grammar, args=[sys.stdin.read()]).start()
