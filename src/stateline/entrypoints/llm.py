"""The offline interface: vLLM's `LLM`."""

import os
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from contextlib import closing, contextmanager
from typing import TYPE_CHECKING, Any, Self

from stateline.config import checks, rollouts
from stateline.config.arguments import check_arguments
from stateline.config.checks import Fixed
from stateline.console import progress
from stateline.entrypoints.llm_engine import LLMEngine
from stateline.frontend.chat.renderer import Conversation, render_conversations
from stateline.frontend.prompts import (
    Prompt,
    PromptArgument,
    read_tokenization_kwargs,
    tokenize_prompts,
)
from stateline.frontend.tokenization.tokenizer import require_tokenizer
from stateline.inputs import LoRARequest
from stateline.outputs import Metric, RequestOutput
from stateline.protocol.worker_messages import ModelFacts
from stateline.sampling_params import SamplingParams

if TYPE_CHECKING:
    from stateline.engine.arg_utils import EngineArgs

# For a misspelt argument.
_SUGGESTED = ("lora_request", "priority", "sampling_params", "tokenization_kwargs", "use_tqdm")
_FIXED_IN_GENERATE = {
    "mm_processor_kwargs": Fixed((None, {}), "images' sizes are set when the engine starts"),
}
_FIXED_IN_CHAT = _FIXED_IN_GENERATE | {
    "chat_template_content_format": Fixed(("auto",), "only a message with images keeps its parts"),
}


class LLM:
    """Loads a model in this process, and generates for batches of prompts.

    `model` is a hub name or a folder. The other arguments are vLLM's, and are listed in
    docs/flags.md. One that would change an answer is obeyed or refused. Threads may share an
    `LLM`: their calls run one after another.
    """

    def __init__(
        self,
        model: str | os.PathLike[str],
        tokenizer: str | os.PathLike[str] | None = None,
        **arguments: Any,
    ) -> None:
        settings = check_arguments(model, {"tokenizer": tokenizer, **arguments})
        self._engine, self._chat_template = LLMEngine(settings), settings.chat_template

    @classmethod
    def from_engine_args(cls, engine_args: "EngineArgs") -> Self:
        return cls(**vars(engine_args))

    @property
    def facts(self) -> ModelFacts:
        """What was chosen at start-up: the device, the dtypes and the limits."""
        return self._engine.facts

    @property
    def image_token_id(self) -> int | None:
        """The token that marks an image's place in a prompt. None if the model takes no images."""
        return self._engine.inputs.preprocessor.image_token_id

    @property
    def llm_engine(self) -> LLMEngine:
        """For trainers, which call `load_weights` through it. See docs/training.md."""
        return self._engine

    def generate(
        self,
        prompts: PromptArgument | Sequence[PromptArgument],
        sampling_params: SamplingParams | Sequence[SamplingParams] | None = None,
        use_tqdm: bool | Callable[..., Any] = True,
        *,
        lora_request: LoRARequest | Sequence[LoRARequest | None] | None = None,
        priority: int | Sequence[int] | None = None,
        tokenization_kwargs: Mapping[str, Any] | None = None,
        **others: object,
    ) -> list[RequestOutput]:
        """Continue each prompt, and return the results in the prompts' order.

        A prompt is a string, a list of token ids, `{"prompt": text}` or
        `{"prompt_token_ids": ids}`. A dict may add `"multi_modal_data": {"image": images}` and a
        `"cache_salt"`. An encoder-decoder also takes
        `{"encoder_prompt": prompt, "decoder_prompt": prompt}`.

        A request that fails while it runs has `finish_reason="error"`, and the others go on.
        """
        checks.other_arguments("generate", others, _FIXED_IN_GENERATE, _SUGGESTED)
        encoding = read_tokenization_kwargs(tokenization_kwargs, self.facts.max_model_len)
        tokenized = tokenize_prompts(
            prompts,
            self._engine.tokenizer,
            add_special_tokens=encoding.add_special_tokens,
            truncation=encoding.truncation,
        )
        return self._generate(tokenized, sampling_params, lora_request, priority, use_tqdm)

    def chat(
        self,
        messages: Conversation | Sequence[Conversation],
        sampling_params: SamplingParams | Sequence[SamplingParams] | None = None,
        use_tqdm: bool | Callable[..., Any] = True,
        *,
        lora_request: LoRARequest | Sequence[LoRARequest | None] | None = None,
        priority: int | Sequence[int] | None = None,
        tokenization_kwargs: Mapping[str, Any] | None = None,
        tools: Sequence[Mapping[str, Any]] | None = None,
        chat_template: str | None = None,
        chat_template_kwargs: Mapping[str, Any] | None = None,
        add_generation_prompt: bool = True,
        continue_final_message: bool = False,
        **others: object,
    ) -> list[RequestOutput]:
        """Answer one conversation, or each of several, through the model's chat template."""
        checks.other_arguments("chat", others, _FIXED_IN_CHAT, _SUGGESTED)
        prompts = render_conversations(
            messages,
            self._engine.tokenizer,
            tools=tools,
            chat_template=self._chat_template if chat_template is None else chat_template,
            chat_template_kwargs=chat_template_kwargs,
            add_generation_prompt=add_generation_prompt,
            continue_final_message=continue_final_message,
            encoding=read_tokenization_kwargs(
                tokenization_kwargs, self.facts.max_model_len, add_special_tokens=False
            ),
        )
        return self._generate(prompts, sampling_params, lora_request, priority, use_tqdm)

    def get_tokenizer(self) -> Any:
        """Return the model's transformers tokenizer."""
        return require_tokenizer(self._engine.tokenizer, "get_tokenizer()").pretrained

    def get_default_sampling_params(self) -> SamplingParams:
        """Return what a call without sampling parameters uses: generation_config.json's values."""
        return self._engine.inputs.default_params()

    def get_metrics(self) -> list[Metric]:
        """Return counters and gauges under vLLM's names."""
        return self._engine.metrics()

    def reset_prefix_cache(
        self, reset_running_requests: bool = False, reset_connector: bool = False
    ) -> bool:
        """Forget every prefix and image, so that the next request starts cold. Return True.

        vLLM's arguments change nothing: no request is running, and the host tier always goes.
        """
        self._engine.reset_prefix_cache()
        return True

    def sleep(self, level: int = 1, mode: str = "abort", reset_connector: bool = True) -> None:
        """Give the device's memory back. Level 1 moves the weights to the host, and 2 discards
        them. Level 0 only pauses.

        vLLM's other arguments change nothing: no request is running, and the host tier always goes.
        """
        rollouts.pause_mode(mode)
        self._engine.call(
            "sleep", rollouts.sleep_level(level, self._engine.config.enable_sleep_mode)
        )

    def wake_up(self, tags: Iterable[str] | None = None) -> bool:
        """Wake "weights", "kv_cache" and "scheduling", or some. Return whether all are awake."""
        self._engine.call("wake_up", rollouts.wake_tags(tags))
        return not self._engine.is_sleeping()

    def collective_rpc(
        self,
        method: str | Callable[..., Any],
        timeout: float | None = None,
        args: Iterable[object] = (),
        kwargs: Mapping[str, object] | None = None,
    ) -> list[Any]:
        """Call "reload_weights" or an extension's method on every worker, and list the results.

        A function is given the worker, which must be in this process.
        """
        call = rollouts.worker_call(method, timeout, args, kwargs)
        return [it for results in self._engine.call("collective_rpc", *call) for it in results]

    def _generate(
        self,
        prompts: list[Prompt],
        params: object,
        lora_request: object,
        priority: object,
        use_tqdm: object,
    ) -> list[RequestOutput]:
        """Check the prompts and make requests of them, then step the engine until all finish."""
        requests = self._engine.inputs.process(prompts, params, priority)
        self._engine.inputs.adapters.assign(requests, lora_request)
        with _progress_bar(use_tqdm, len(requests)) as advance:
            self._engine.run(requests, on_finished=advance)
        return [request.output for request in requests]


@contextmanager
def _progress_bar(use_tqdm: object, total: int) -> Iterator[Callable[[int], None]]:
    """Show our own bar, or none, or the one that a callable such as `tqdm` makes."""
    if callable(use_tqdm):
        with closing(use_tqdm(total=total, desc="Generating")) as bar:
            yield bar.update
    else:
        enabled = checks.flag("use_tqdm", use_tqdm) and total > 0
        with progress("Generating", total, enabled=enabled) as advance:
            yield advance
