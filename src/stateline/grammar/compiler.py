"""Compiles grammars in threads. llguidance releases the GIL meanwhile, so the steps go on."""

import signal
import subprocess
import sys
import tempfile
import threading
from concurrent.futures import CancelledError, Future, ThreadPoolExecutor
from dataclasses import dataclass
from pathlib import Path

from llguidance import LLMatcher, LLParserLimits, LLTokenizer

from stateline.errors import InvalidArgumentError
from stateline.grammar.notation import definition
from stateline.grammar.vocabulary import Vocabulary
from stateline.structured_outputs import StructuredOutputsParams

MAX_SECONDS = 10
THREADS = 8

_TRIAL = Path(__file__).with_name("trial.py")
_POLL_SECONDS = 0.005
_MAX_ERROR_LENGTH = 500  # llguidance quotes the grammar


@dataclass(eq=False)
class Compilation:
    future: Future[LLMatcher]
    cancelled: threading.Event

    def cancel(self) -> None:
        self.future.cancel()
        self.cancelled.set()


class Compiler:
    def __init__(self, vocabulary: Vocabulary, vocab_size: int) -> None:
        """Building the tokenizer's trie holds the GIL, for up to a second or so."""
        try:
            self.tokenizer = LLTokenizer(
                vocabulary.tokenizer_json,
                n_vocab=max(vocabulary.size, vocab_size),
                eos_token=list(vocabulary.eos_token_ids),
            )
        except ValueError as error:
            raise InvalidArgumentError(
                f"Structured output can't work with this tokenizer: {error}"
            ) from error
        self._threads = ThreadPoolExecutor(THREADS, thread_name_prefix="grammar")

    def start(self, params: StructuredOutputsParams) -> Compilation:
        cancelled = threading.Event()
        return Compilation(self._threads.submit(self._compile, params, cancelled), cancelled)

    def _is_special(self, tag: str) -> bool:
        first, *others = self.tokenizer.tokenize_str(tag, parse_special=True)
        return not others and self.tokenizer.is_special_token(first)

    def _compile(self, params: StructuredOutputsParams, cancelled: threading.Event) -> LLMatcher:
        text = definition(params, self._is_special)
        _try_apart(text, cancelled)
        limits = LLParserLimits(verbose_errors=False)
        matcher = LLMatcher(self.tokenizer, text, log_level=0, limits=limits)
        matcher.compute_bitmask()  # the first builds much of the lexer, which copies inherit
        if matcher.is_error():
            raise InvalidArgumentError(error_of(matcher))
        return matcher


def error_of(matcher: LLMatcher) -> str:
    return matcher.get_error().removesuffix("<non-verbose/>").strip()[:_MAX_ERROR_LENGTH]


def _try_apart(text: str, cancelled: threading.Event) -> None:
    command = [sys.executable, "-P", str(_TRIAL), str(MAX_SECONDS)]
    with tempfile.TemporaryFile() as source:
        source.write(text.encode())
        source.seek(0)
        trial = subprocess.Popen(command, stdin=source, stderr=subprocess.DEVNULL)
    while trial.poll() is None:
        if cancelled.wait(_POLL_SECONDS):
            trial.kill()
            trial.wait()
            raise CancelledError
    if trial.returncode == -signal.SIGALRM:
        raise InvalidArgumentError(f"it takes more than {MAX_SECONDS} seconds. Simplify it.")
    if trial.returncode < 0:
        raise InvalidArgumentError(
            "it is too large, or its rules refer to each other in too long a chain. Simplify it."
        )
    if trial.returncode:
        raise subprocess.CalledProcessError(trial.returncode, command)
