"""Compiles grammars in threads. llguidance releases the GIL meanwhile, so the steps go on.

A grammar's cost isn't known until it has been compiled. So each starts in a queue that allows it a
little CPU time and memory, and moves to a slower queue if it needs more. Within a queue, short
grammars overtake long ones.
"""

import math
import signal
import subprocess
import sys
import tempfile
import time
from concurrent.futures import Future, InvalidStateError, ThreadPoolExecutor
from contextlib import suppress
from pathlib import Path
from queue import PriorityQueue
from typing import NamedTuple

import psutil
from llguidance import LLMatcher, LLParserLimits, LLTokenizer

from stateline.config.structured_outputs import StructuredOutputsParams
from stateline.errors import InvalidArgumentError
from stateline.grammar.lark import grammar_definition
from stateline.protocol.vocabulary import Vocabulary

MAX_SECONDS = 10


class _QueueLimits(NamedTuple):
    threads: int
    cpu_seconds: float
    memory_mib: int


# All queues together must stay within a few hundred MB.
QUEUES = (_QueueLimits(2, 0.3, 40), _QueueLimits(1, 1.5, 64), _QueueLimits(1, math.inf, 192))

_TRIAL = Path(__file__).with_name("trial.py")
_POLL_SECONDS = 0.005
_IDLE_TRIAL_BYTES = 24 * 2**20  # the interpreter and llguidance
_YIELD_SECONDS_PER_CHARACTER = 1e-3  # how much later a grammar may come, and still overtake
_MAX_ERROR_LENGTH = 500  # llguidance quotes the grammar


class Compilation(Future[LLMatcher]):
    """A grammar that is being compiled. It can be cancelled until it is done."""

    def __init__(self, params: StructuredOutputsParams) -> None:
        super().__init__()
        self.params = params
        self.memory_bytes = 0  # about what the result holds, as measured in its trial
        self._due = time.monotonic() + len(repr(params)) * _YIELD_SECONDS_PER_CHARACTER

    def __lt__(self, other: "Compilation") -> bool:
        return self._due < other._due  # a queue compiles the earliest first


class GrammarCompiler:
    """Compiles grammars to llguidance's matchers in the background, for one tokenizer."""

    def __init__(self, vocabulary: Vocabulary, vocab_size: int) -> None:
        """Index the vocabulary, which holds the GIL for up to a second."""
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
        self._queues = [PriorityQueue[Compilation]() for _ in QUEUES]
        self._threads = [ThreadPoolExecutor(limits.threads, "grammar") for limits in QUEUES]

    def start(self, params: StructuredOutputsParams) -> Compilation:
        """Queue a grammar, and return the future of its matcher."""
        self._enqueue(compilation := Compilation(params), 0)
        return compilation

    def _enqueue(self, compilation: Compilation, queue: int) -> None:
        self._queues[queue].put(compilation)
        self._threads[queue].submit(self._run_next, queue)

    def _run_next(self, queue: int) -> None:
        if (compilation := self._queues[queue].get()).cancelled():
            return
        with suppress(InvalidStateError):  # it was cancelled meanwhile
            try:
                text = grammar_definition(compilation.params, self._special_id)
                if _try_in_subprocess(text, compilation, QUEUES[queue]):
                    compilation.set_result(self._compile(text))
                elif not compilation.cancelled():
                    self._enqueue(compilation, queue + 1)
            except Exception as error:  # for the requests that wait for it
                compilation.set_exception(error)

    def _special_id(self, tag: str) -> int | None:
        first, *others = self.tokenizer.tokenize_str(tag, parse_special=True)
        return first if not others and self.tokenizer.is_special_token(first) else None

    def _compile(self, text: str) -> LLMatcher:
        limits = LLParserLimits(verbose_errors=False)
        matcher = LLMatcher(self.tokenizer, text, log_level=0, limits=limits)
        matcher.compute_bitmask()  # the first builds much of the lexer, which copies inherit
        if matcher.is_error():
            raise InvalidArgumentError(error_of(matcher))
        return matcher


def error_of(matcher: LLMatcher) -> str:
    return matcher.get_error().removesuffix("<non-verbose/>").strip()[:_MAX_ERROR_LENGTH]


def _try_in_subprocess(text: str, compilation: Compilation, limits: _QueueLimits) -> bool:
    """Run trial.py on a grammar. Return False if that is cancelled or needs a slower queue."""
    command = [sys.executable, "-P", str(_TRIAL), str(MAX_SECONDS), str(limits.memory_mib)]
    with tempfile.TemporaryFile() as source:
        source.write(text.encode())
        source.seek(0)
        trial = subprocess.Popen(command, stdin=source, stderr=subprocess.DEVNULL)
    process = psutil.Process(trial.pid)
    while trial.poll() is None:
        if compilation.cancelled() or sum(process.cpu_times()[:2]) > limits.cpu_seconds:
            trial.kill()
            trial.wait()
            return False
        used = process.memory_info().rss - _IDLE_TRIAL_BYTES
        compilation.memory_bytes = max(compilation.memory_bytes, used)
        time.sleep(_POLL_SECONDS)
    if trial.returncode == -signal.SIGALRM:
        raise InvalidArgumentError(f"it takes more than {MAX_SECONDS} seconds. Simplify it.")
    if trial.returncode and limits is not QUEUES[-1]:
        return False
    if trial.returncode < 0:
        raise InvalidArgumentError(
            f"it needs more than {limits.memory_mib} MiB of memory, or its rules refer to each "
            "other in too long a chain. Simplify it."
        )
    if trial.returncode:
        raise subprocess.CalledProcessError(trial.returncode, command)
    return True
