"""Joins the frontend to an engine in this process, and steps it until a batch is done."""

import itertools
import threading
import time
from collections.abc import Callable

from stateline.arguments import Settings
from stateline.engine.core import Engine
from stateline.frontend.choose_reader import choose_reader
from stateline.frontend.defaults import (
    default_sampling_params,
    find_eos_token_ids,
    overridden,
    warn_of_unapplied_settings,
)
from stateline.frontend.job import Job
from stateline.frontend.metrics import Totals
from stateline.frontend.prompts import Prompt
from stateline.frontend.tokenizer import load_tokenizer
from stateline.frontend.validation import check_params
from stateline.loading.files import ModelFiles
from stateline.outputs import Metric
from stateline.sampling_params import SamplingParams


class Driver:
    """What `LLM` and the command line share. It has no reference cycles, so that dropping it
    frees the device's memory at once."""

    def __init__(self, settings: Settings) -> None:
        config = settings.engine
        self._files = files = ModelFiles.open(config.model, config.revision, config.download_dir)
        # Before the weights, which take far longer to fail.
        self.tokenizer = None if settings.skip_tokenizer_init else load_tokenizer(settings, files)
        self._engine = Engine(config, files)
        self.facts = self._engine.facts
        self.reader = choose_reader(config, files, self.facts)
        # Older checkpoints keep their generation settings in config.json.
        warn_of_unapplied_settings(files.generation_config or files.config)
        self._eos_token_ids = find_eos_token_ids(
            [overridden(files.config, config.hf_overrides), files.generation_config],
            self.tokenizer,
            self.facts.vocab_size,
        )
        self._totals = Totals()
        self._job_ids = itertools.count()
        self._sequence_ids = itertools.count()
        self._lock = threading.Lock()

    def default_params(self) -> SamplingParams:
        return default_sampling_params(self._files.generation_config)

    def metrics(self) -> list[Metric]:
        return self._totals.report(self._files.name, self._engine.stats())

    def prepare(self, prompts: list[Prompt], params: object) -> list[Job]:
        """Check a whole batch. Nothing is queued yet, so a refusal leaves nothing behind."""
        if params is None:
            params = self.default_params()
        checked = check_params(params, len(prompts), self.facts, self.tokenizer)
        prompts = [
            self.reader.read("The prompt" if len(prompts) == 1 else f"Prompt {index}", prompt)
            for index, prompt in enumerate(prompts)
        ]
        return [
            Job(str(next(self._job_ids)), prompt, prompt_params, self.tokenizer)
            for prompt, prompt_params in zip(prompts, checked, strict=True)
        ]

    def run(
        self,
        jobs: list[Job],
        *,
        on_finished: Callable[[int], None] | None = None,
        on_step: Callable[[], None] | None = None,
    ) -> None:
        """Fill in every job's output. `on_finished` is told how many jobs a step completed."""
        with self._lock:
            try:
                sequences = self._submit(jobs)
                while self._engine.has_work:
                    finished = self._step(sequences)
                    if on_finished and finished:
                        on_finished(finished)
                    if on_step:
                        on_step()
            except BaseException:  # Ctrl-C too, which can strike in the middle of a step
                self._engine.reset()
                raise

    def _submit(self, jobs: list[Job]) -> dict[int, tuple[Job, int]]:
        """Queue every job's sequences. Return the job and the choice of each, by its id."""
        sequences = {}
        for job in jobs:
            for request in job.requests(self._sequence_ids, self._eos_token_ids):
                sequences[request.id] = job, request.choice
                self._engine.add(request)
        return sequences

    def _step(self, sequences: dict[int, tuple[Job, int]]) -> int:
        updates = self._engine.step()
        now = time.time()
        finished = 0
        for update in updates:
            job, choice = sequences[update.request_id]
            if job.absorb(choice, update, now):
                self._engine.abort(update.request_id)
            if job.output.finished:
                self._totals.count(job.output)
                finished += 1
        return finished
