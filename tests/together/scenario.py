"""One engine with some features on, and the turns of requests that it is sent."""

from collections.abc import Callable
from dataclasses import dataclass, field
from pathlib import Path

import torch

from stateline import LLM, SamplingParams
from tests.encoders import IMAGE
from tests.engine.parity import make_llm
from tests.families import families
from tests.parallel.threads import split_llm

POISON = 200  # the token whose embedding is NaN, where a scenario has one
NEVER_SAMPLED = {POISON: -100, IMAGE: -100}
LETTERS = list(b"abc")  # with so few tokens, n-grams and stop strings recur


@dataclass
class Request:
    prompt: dict  # with the decoder's tokens in `prompt_token_ids`, and maybe an `encoder_prompt`
    options: dict  # SamplingParams'
    arguments: dict = field(default_factory=dict)  # generate's, which take a list: one a prompt
    features: list[str] = field(default_factory=list)
    allowed: dict[int, list[int]] = field(default_factory=dict)  # tokens, by place in the output
    abort_after: int | None = None  # steps
    fails: bool = False
    adapter: int | None = None  # in the scenario's `tuned`

    @property
    def params(self):
        return SamplingParams(**self.options)

    @property
    def as_sent(self):
        prompt = dict(self.prompt)
        source = prompt.pop("encoder_prompt", None)
        return {"encoder_prompt": source, "decoder_prompt": prompt} if source else prompt

    def append(self, token_ids):
        self.prompt["prompt_token_ids"] = [*self.prompt["prompt_token_ids"], *token_ids]

    def use_letters(self):
        self.options["logit_bias"] = NEVER_SAMPLED | dict.fromkeys(LETTERS, 50)


@dataclass
class Scenario:
    """Features change these fields before the engine starts."""

    kind: str
    folder: Path  # the engine's checkpoint
    oracle_folder: Path  # one with the same numbers, in float32
    scratch: Path
    arguments: dict  # LLM's
    tolerance: float | torch.dtype = 1e-3
    on_start: list[Callable] = field(default_factory=list)  # each is called with the LLM
    tuned: list = field(default_factory=list)  # adapters, each with its merged checkpoint

    def start(self, **changes):
        arguments = self.arguments | changes
        tensor = arguments.pop("tensor_parallel_size", 1)
        if tensor > 1 or "pipeline_parallel_size" in arguments:
            return split_llm(self.folder, tensor, **arguments)
        return make_llm(self.folder, **arguments)

    def oracle(self, request, token_ids):
        return families()[self.kind].oracle(self.folder_for(request), request.as_sent, token_ids)

    def folder_for(self, request):
        """The oracle's checkpoint, with the request's adapter merged into it."""
        return self.oracle_folder if request.adapter is None else self.tuned[request.adapter].merged

    def arguments_for(self, request):
        if request.adapter is None:
            return request.arguments
        return request.arguments | {"lora_request": self.tuned[request.adapter].request}

    def prompts(self, *lengths):
        return [_flattened(prompt) for prompt in families()[self.kind].prompts(*lengths)]


@dataclass
class Outcome:
    """All that a scenario's engine has answered so far."""

    scenario: Scenario
    llm: LLM
    answers: list = field(default_factory=list)  # each request with its result
    counters: dict = field(default_factory=dict)

    def choices(self, feature):
        """Return the choices of the requests that had the feature."""
        return [
            choice
            for request, result in self.answers
            if feature in request.features
            for choice in result.outputs
        ]


def new_request(prompt, max_tokens, letters, logprobs=2):
    options = {"temperature": 0, "ignore_eos": True, "logit_bias": NEVER_SAMPLED}
    request = Request(dict(prompt), options | {"max_tokens": max_tokens, "logprobs": logprobs})
    if letters:
        request.use_letters()
    return request


def _flattened(prompt):
    if "decoder_prompt" in prompt:
        prompt = prompt["decoder_prompt"] | {"encoder_prompt": prompt["encoder_prompt"]}
    token_ids = [token - (token == POISON) for token in prompt["prompt_token_ids"]]
    return prompt | {"prompt_token_ids": token_ids}
