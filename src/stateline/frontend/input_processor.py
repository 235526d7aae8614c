"""Checks prompts and sampling parameters against the model, and makes requests of them."""

import itertools
from typing import Any

from stateline.cache.snapshot_policy import ANSWER_INTERVAL
from stateline.config import checks
from stateline.config.arguments import Settings
from stateline.config.engine import EngineConfig
from stateline.frontend.adapters.adapter_cache import AdapterCache
from stateline.frontend.generation_config import (
    apply_hf_overrides,
    default_sampling_params,
    find_eos_token_ids,
    most_output_tokens,
    warn_of_unapplied_settings,
)
from stateline.frontend.preprocess import make_preprocessor
from stateline.frontend.prompts import Prompt, prompt_name
from stateline.frontend.request_state import RequestState
from stateline.frontend.tokenization.tokenizer import Tokenizer
from stateline.frontend.validation import check_params, check_priorities
from stateline.loading.files import ModelFiles
from stateline.protocol.engine_messages import EngineRequest
from stateline.protocol.worker_messages import ModelFacts
from stateline.sampling_params import SamplingParams

# With an output for every token, a large batch of a small model would wait for the host.
_UNSTREAMED_OUTPUT_INTERVAL = 16


class InputProcessor:
    """Turns prompts from `tokenize_prompts` or `render_conversations` into requests.

    Checks against the model happen here. The engine checks only grammars.
    """

    def __init__(
        self,
        settings: Settings,
        files: ModelFiles,
        generation_config: dict[str, Any],
        tokenizer: Tokenizer | None,
        facts: ModelFacts,
    ) -> None:
        config, self._tokenizer, self._facts = settings.engine, tokenizer, facts
        self._max_logprobs = settings.max_logprobs
        self.generation_config = generation_config
        self.most_output_tokens = most_output_tokens(settings, generation_config)
        self.adapters = AdapterCache(config, facts.lora_targets)
        self.preprocessor = make_preprocessor(config, files, facts)
        warn_of_unapplied_settings(generation_config, files.config, facts.max_model_len, tokenizer)
        self._eos_token_ids = eos_token_ids(
            config, files, generation_config, tokenizer, facts.vocab_size
        )
        if tokenizer:
            tokenizer.context_length = self.preprocessor.context_length
            never_said = *self._eos_token_ids, self.preprocessor.image_token_id
            tokenizer.special_tokens.exclude_from_answers(never_said)
        self._request_ids = itertools.count()
        self._next_sequence_id = 0

    def default_params(self) -> SamplingParams:
        """Return the sampling parameters of the model's generation config."""
        return default_sampling_params(
            self.generation_config, self._facts.vocab_size, self._tokenizer
        )

    def process(
        self, prompts: list[Prompt], params: object, priority: object = None
    ) -> list[RequestState]:
        """Validate and preprocess a whole batch. Any thread may call this.

        Nothing is queued yet, so an error leaves nothing behind.
        """
        if params is None:
            params = self.default_params()
        checked = check_params(params, len(prompts), self._facts, self._tokenizer)
        priorities = check_priorities(priority, len(prompts))
        for each in checked if self._max_logprobs is not None else ():
            most = max(each.logprobs or 0, each.prompt_logprobs or 0)
            checks.integer("With max_logprobs set, logprobs", most, high=self._max_logprobs)
        prompts = [
            self.preprocessor.preprocess(prompt_name(index, len(prompts)), prompt)
            for index, prompt in enumerate(prompts)
        ]
        return [
            RequestState(str(next(self._request_ids)), prompt, own, self._tokenizer, urgency)
            for prompt, own, urgency in zip(prompts, checked, priorities, strict=True)
        ]

    def engine_requests(
        self, requests: list[RequestState], *, streamed: bool
    ) -> list[EngineRequest]:
        """Number one call's sequences, and return what the engine must know of its requests."""
        call_id, engine_requests = self._next_sequence_id, []
        for request in requests:
            prompt, params = request.prompt, request.params
            is_chat = bool(prompt.boundaries)  # whose next turn will hold this answer
            first = self._next_sequence_id
            self._next_sequence_id += params.n
            request.sequence_ids = range(first, self._next_sequence_id)
            engine_requests.append(
                EngineRequest(
                    first,
                    prompt.token_ids,
                    params,
                    self._eos_token_ids,
                    prompt.encoder_inputs,
                    prompt.cache_salt,
                    # Multiple-choice prompts share all before their scored tokens.
                    boundaries=(*prompt.boundaries, prompt.first_scored - 1),
                    first_scored=prompt.first_scored,
                    output_interval=1 if streamed or params.stop else _UNSTREAMED_OUTPUT_INTERVAL,
                    call_id=call_id,
                    snapshot_interval=ANSWER_INTERVAL if is_chat and params.stop else None,
                    priority=request.priority,
                    data_parallel_rank=request.data_parallel_rank,
                    adapter=request.adapter,
                )
            )
        return engine_requests


def eos_token_ids(
    config: EngineConfig,
    files: ModelFiles,
    generation_config: dict[str, Any],
    tokenizer: Tokenizer | None,
    vocab_size: int,
) -> frozenset[int]:
    """Return the tokens that end a sequence. The model's own do, whatever config was chosen."""
    configs = [apply_hf_overrides(files.config, config.hf_overrides), files.generation_config]
    return find_eos_token_ids([*configs, generation_config], tokenizer, vocab_size)
