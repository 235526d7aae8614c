"""Checks a request against the server's limits, and tokenises it for the engine."""

import asyncio
import time
from dataclasses import replace

from stateline.config import checks
from stateline.config.structured_outputs import StructuredOutputsParams
from stateline.console import logger
from stateline.entrypoints.async_engine import AsyncEngine
from stateline.entrypoints.server import request_limits as limits
from stateline.entrypoints.server.generation.billing_header import without_billing_headers
from stateline.entrypoints.server.generation.events import Generation
from stateline.entrypoints.server.generation.media import MediaConnector
from stateline.entrypoints.server.generation.request import ChatPrompt, GenerationRequest
from stateline.entrypoints.server.generation.served_adapters import ServedAdapters
from stateline.entrypoints.server.http_errors import FieldError, HTTPError
from stateline.entrypoints.server.json_input import JsonObject
from stateline.entrypoints.server.server_args import ServerArgs, check_template_variables
from stateline.errors import InvalidArgumentError
from stateline.frontend.chat.renderer import render_conversations
from stateline.frontend.generation_config import over_defaults
from stateline.frontend.lengths import Truncation
from stateline.frontend.prompts import Prompt, tokenize_prompts
from stateline.frontend.request_state import RequestState
from stateline.frontend.tokenization.tokenizer import EncodeOptions, Tokenizer, require_tokenizer
from stateline.frontend.validation import check_context_length
from stateline.parsers import TAGS, ReplyParser
from stateline.sampling_params import SamplingParams


class GenerationService:
    """Prepares requests for one engine, whichever API, socket or file they came from.

    Work that grows with a request's size runs in a thread, to keep the streams flowing.
    """

    def __init__(self, engine: AsyncEngine, args: ServerArgs, model_path: str) -> None:
        self.engine, self.args, self.model_path = engine, args, model_path
        self.model_name = args.served_model_name[0]
        self.adapters = ServedAdapters(engine.inputs.adapters, args)
        self.started = int(time.time())
        self._defaults = engine.inputs.default_params()
        has_limit = engine.inputs.generation_config.get("max_new_tokens") is not None
        self._chat_max_tokens = self._defaults.max_tokens if has_limit else None
        added = engine.tokenizer.backend.get_added_tokens_decoder() if engine.tokenizer else {}
        self._tags_are_special = any(it.special and it.content in TAGS for it in added.values())
        takes_images = engine.inputs.preprocessor.image_token_id is not None
        self._media = MediaConnector(
            args.allowed_media_domains,
            args.allowed_local_media_path,
            engine.facts.max_encoder_inputs if takes_images else 0,
        )

    async def prepare(self, request: GenerationRequest, key_index: int | None) -> Generation:
        """Return the request, ready to be queued. `key_index` numbers the caller's API key."""
        request = await self._resolve(request, key_index)
        if isinstance(request.prompt, ChatPrompt):
            return await asyncio.to_thread(self._prepare_chat, request, request.prompt)
        return await asyncio.to_thread(self._prepare_batch, request, request.prompt)

    async def count_tokens(self, request: GenerationRequest, key_index: int | None) -> int:
        """Return the length of a chat's prompt, even if its text is too long for the model."""
        request = await self._resolve(request, key_index)
        assert isinstance(request.prompt, ChatPrompt)
        return await asyncio.to_thread(self._count_tokens, request, request.prompt)

    def check_served(self, name: str) -> None:
        if name not in self.args.served_model_name and name not in self.adapters.by_name:
            message = f"The model {name[:200]!r} isn't served. Use {self.model_name!r}."
            raise HTTPError(404, message, "model_not_found")

    async def _resolve(
        self, request: GenerationRequest, key_index: int | None
    ) -> GenerationRequest:
        """Check the model's name, choose the caller's cache, and load linked images."""
        if request.model:
            self.check_served(request.model)
            request = replace(request, adapter=self.adapters.by_name.get(request.model))
        if key_index is not None:  # a cache hit would tell one key's holder what another has sent
            request = replace(request, cache_salt=f"{key_index}:{request.cache_salt or ''}")
        if isinstance(request.prompt, ChatPrompt):
            await self._media.load_into(request.prompt.messages)
        return request

    def _count_tokens(self, request: GenerationRequest, chat: ChatPrompt) -> int:
        encoding = self._chat_encoding(request)._replace(must_fit=False)
        prompt = render_chat(chat, self.engine.tokenizer, self.args, encoding)
        if prompt.images:  # only the model's preprocessor knows how many tokens they take
            prompt = self.engine.inputs.preprocessor.preprocess("The prompt", prompt)
        return len(prompt.token_ids)

    def _prepare_batch(
        self, request: GenerationRequest, batch: list[str | list[int]]
    ) -> Generation:
        checks.integer("The number of prompts", len(batch), high=limits.PROMPTS)
        checks.integer("Prompts times n", len(batch) * request.n, high=limits.SEQUENCES)
        if request.max_tokens == 0 and not request.echo:
            raise InvalidArgumentError("max_tokens must be at least 1, unless echo is on.")
        if request.max_tokens == 0 and request.sampling.get("logprob_token_ids"):
            message = "logprob_token_ids scores only the output, and max_tokens is 0."
            raise FieldError("logprob_token_ids", message)
        asked = request.max_tokens
        max_tokens = self._defaults.max_tokens if asked is None else max(asked, 1)
        params = self._sampling_params(request, max_tokens, request.structured_outputs())
        if request.echo and request.logprobs:
            params.prompt_logprobs = max(request.top_logprobs, params.prompt_logprobs or 0)
        tokenizer = self.engine.tokenizer
        prompts = tokenize_prompts(
            [each if isinstance(each, str) else {"prompt_token_ids": each} for each in batch],
            tokenizer,
            add_special_tokens=request.add_special_tokens,
            truncation=self._truncation(request),
        )
        states = self._process(request, prompts, params)
        for output in (state.output for state in states if request.echo):
            if output.prompt is None and tokenizer:
                output.prompt = decode_prompt(tokenizer, output.prompt_token_ids)
        return Generation(request, request.model or self.model_name, states, tokenizer)

    def _prepare_chat(self, request: GenerationRequest, chat: ChatPrompt) -> Generation:
        if request.echo:
            raise FieldError("echo", "echo isn't supported in a chat. Use /v1/completions.")
        if request.top_logprobs and not request.logprobs:
            raise FieldError("top_logprobs", 'top_logprobs needs "logprobs": true.')
        if chat.tools and _is_auto(chat.tool_choice) and not self.args.enable_auto_tool_choice:
            raise FieldError(
                "tool_choice",
                'tool_choice "auto" needs a server started with --enable-auto-tool-choice and '
                "--tool-call-parser.",
            )
        tokenizer = self.engine.tokenizer
        prompt = render_chat(chat, tokenizer, self.args, self._chat_encoding(request))
        parser = ReplyParser(
            self.args.tool_call_parser,
            self.args.reasoning_parser,
            chat.tools,
            prompt.text or "",
            tool_choice=chat.tool_choice,
            parallel_tool_calls=chat.parallel_tool_calls,
        )
        max_tokens = self._chat_max_tokens if request.max_tokens is None else request.max_tokens
        structured_outputs = parser.structured_outputs(request.structured_outputs())
        params = self._sampling_params(request, max_tokens, structured_outputs)
        if parser.needs_special_tokens and self._tags_are_special:
            params = replace(params, skip_special_tokens=False)
        if parser.think_block and chat.forbids_thinking:  # the template has no switch for it
            params = replace(params, thinking_token_budget=0)
        states = self._process(request, [prompt._replace(think_block=parser.think_block)], params)
        return Generation(request, request.model or self.model_name, states, tokenizer, parser)

    def _sampling_params(
        self,
        request: GenerationRequest,
        max_tokens: int | None,
        structured_outputs: StructuredOutputsParams | None,
    ) -> SamplingParams:
        if request.sampling.get("logprob_token_ids") and not request.logprobs:
            raise FieldError("logprob_token_ids", "logprob_token_ids needs logprobs too.")
        if most := self.engine.inputs.most_output_tokens:
            max_tokens = most if max_tokens is None else min(max_tokens, most)
        params = over_defaults(
            self._defaults,
            **request.sampling,
            n=request.n,
            max_tokens=max_tokens,
            logprobs=request.top_logprobs if request.logprobs else None,
            structured_outputs=structured_outputs,
        )
        for count in (params.logprobs or 0, params.prompt_logprobs or 0):
            checks.integer("The number of log-probabilities", count, high=self.args.max_logprobs)
        stop_length = sum(map(len, params.stop))
        checks.integer("The stop strings' total length", stop_length, high=limits.STOP_CHARACTERS)
        return params

    def _chat_encoding(self, request: GenerationRequest) -> EncodeOptions:
        truncation, salt = self._truncation(request), request.cache_salt or ""
        return EncodeOptions(request.add_special_tokens, truncation, cache_salt=salt)

    def _truncation(self, request: GenerationRequest) -> Truncation | None:
        if (kept := request.truncate_prompt_tokens) == 0:
            raise checks.invalid("truncate_prompt_tokens", "-1 or at least 1", kept)
        if kept == -1:
            most = self.engine.facts.max_model_len
            kept = most and max(most - (request.max_tokens or 1), 1)
        return Truncation(kept, request.truncation_side) if kept else None

    def _process(
        self, request: GenerationRequest, prompts: list[Prompt], params: SamplingParams
    ) -> list[RequestState]:
        if request.priority and self.args.scheduling_policy != "priority":
            message = "priority needs a server started with --scheduling-policy priority."
            raise FieldError("priority", message)
        prompts = [prompt._replace(cache_salt=request.cache_salt) for prompt in prompts]
        states = self.engine.inputs.process(prompts, params, request.priority)
        if served := request.adapter:
            for state in states:
                state.use_adapter(served.request, served.adapter)
        lengths = [len(state.output.prompt_token_ids) for state in states]
        if request.max_tokens_must_fit:
            check_context_length(max(lengths), request.max_tokens, self.engine.facts.max_model_len)
        if params.prompt_logprobs is not None:
            logprobs = sum(lengths) * request.n * (params.prompt_logprobs + 1)
            name = "The prompts' tokens, times n, times the log-probabilities of each,"
            checks.integer(name, logprobs, high=limits.PROMPT_LOGPROBS)
        for place, (state, prompt) in enumerate(zip(states, prompts, strict=True)):
            name = request.request_id if len(states) == 1 else f"{request.request_id}-{place}"
            state.output.request_id = name
            if self.args.enable_log_requests:
                shown = (prompt.text or prompt.token_ids)[: self.args.max_log_len]
                logger.info("Request %r: Prompt: %r, with %r", name, shown, params)
        return states


def render_chat(
    chat: ChatPrompt, tokenizer: Tokenizer | None, args: ServerArgs, encoding: EncodeOptions
) -> Prompt:
    """Apply the chat template, by the same path as `LLM.chat`."""
    variables = args.default_chat_template_kwargs | chat.template_variables
    check_template_variables("chat_template_kwargs", variables)
    tokenizer = require_tokenizer(tokenizer, "A chat")
    if args.chat_template is None and not tokenizer.has_chat_template:
        raise InvalidArgumentError(
            "The tokenizer has no chat template, as is usual for a base model. "
            "Use /v1/completions, or start the server with --chat-template."
        )
    opens_reply, continues = chat.add_generation_prompt, chat.continue_final_message
    (prompt,) = render_conversations(
        list(without_billing_headers(chat.messages)),
        tokenizer,
        tools=chat.tools,
        chat_template=args.chat_template,
        chat_template_kwargs=variables,
        add_generation_prompt=not continues if opens_reply is None else opens_reply,
        continue_final_message=continues,
        encoding=encoding,
    )
    return prompt


def decode_prompt(tokenizer: Tokenizer, token_ids: list[int]) -> str:
    """Decode as a batch of one, since only that call releases the GIL."""
    return tokenizer.backend.decode_batch([token_ids], skip_special_tokens=False)[0]


def _is_auto(tool_choice: str | JsonObject) -> bool:
    match tool_choice:
        case "auto" | {"allowed_tools": {"mode": "auto"}}:
            return True
    return False
