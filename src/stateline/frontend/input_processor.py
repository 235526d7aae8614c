"""What the two drivers share: everything between a model's files and checked jobs."""

import itertools
from abc import ABC, abstractmethod

from stateline.config.arguments import Settings
from stateline.config.engine import EngineConfig
from stateline.frontend.choose_reader import choose_reader
from stateline.frontend.defaults import (
    default_sampling_params,
    find_eos_token_ids,
    overridden,
    warn_of_unapplied_settings,
)
from stateline.frontend.metrics import Totals
from stateline.frontend.prompts import Prompt, prompt_name
from stateline.frontend.request_state import RequestState
from stateline.frontend.tokenization.tokenizer_files import check_draft_tokenizer, load_tokenizer
from stateline.frontend.validation import check_params
from stateline.grammar.vocabulary import Vocabulary
from stateline.loading.files import ModelFiles
from stateline.protocol.engine_messages import EngineRequest
from stateline.protocol.worker_messages import ModelFacts
from stateline.sampling_params import SamplingParams


class Frontend(ABC):
    """A subclass says where the engine runs, and takes the jobs to it."""

    def __init__(self, settings: Settings) -> None:
        config = settings.engine
        self._files = files = ModelFiles.open(config.model, config.revision, config.download_dir)
        files.warn_of_unused_revision("revision", config.revision)
        configs = [overridden(files.config, config.hf_overrides), files.generation_config]
        # Before the weights, which take far longer to fail.
        self.tokenizer = None if settings.skip_tokenizer_init else load_tokenizer(settings, files)
        vocabulary = None
        if tokenizer := self.tokenizer:
            check_draft_tokenizer(config, tokenizer)
            size = tokenizer.backend.get_vocab_size()
            vocabulary = tokenizer.vocabulary(find_eos_token_ids(configs, tokenizer, size))
        self.facts = self._start_engine(config, files, vocabulary)
        self.reader = choose_reader(config, files, self.facts)
        if self.tokenizer:
            self.tokenizer.context_length = self.reader.context_length
        warn_of_unapplied_settings(
            files.generation_config, files.config, self.facts.max_model_len, self.tokenizer
        )
        self._eos_token_ids = find_eos_token_ids(configs, self.tokenizer, self.facts.vocab_size)
        self._totals = Totals()
        self._job_ids = itertools.count()
        self._sequence_ids = itertools.count()

    @abstractmethod
    def _start_engine(
        self, config: EngineConfig, files: ModelFiles, vocabulary: Vocabulary | None
    ) -> ModelFacts: ...

    @property
    def generation_config(self) -> dict[str, object]:
        return self._files.generation_config

    def default_params(self) -> SamplingParams:
        return default_sampling_params(
            self.generation_config, self.facts.vocab_size, self.tokenizer
        )

    def prepare(self, prompts: list[Prompt], params: object) -> list[RequestState]:
        """Check a whole batch. Nothing is queued yet, so a refusal leaves nothing behind."""
        if params is None:
            params = self.default_params()
        checked = check_params(params, len(prompts), self.facts, self.tokenizer)
        prompts = [
            self.reader.read(prompt_name(index, len(prompts)), prompt)
            for index, prompt in enumerate(prompts)
        ]
        return [
            RequestState(str(next(self._job_ids)), prompt, prompt_params, self.tokenizer)
            for prompt, prompt_params in zip(prompts, checked, strict=True)
        ]

    def _requests(self, job: RequestState, *, watched: bool) -> list[EngineRequest]:
        return job.requests(self._sequence_ids, self._eos_token_ids, watched=watched)
