"""What each route does, apart from HTTP, so that a batch file gets the same answers."""

import asyncio
import time
from dataclasses import replace
from typing import Any

from stateline.config import checks
from stateline.console import logger
from stateline.entrypoints.async_engine import AsyncEngine
from stateline.entrypoints.server import conversations, limits
from stateline.entrypoints.server.bodies import (
    AnyBody,
    Chat,
    Completion,
    Detokenize,
    Generation,
    Object,
    Tokenize,
    read_body,
)
from stateline.entrypoints.server.choices import ChatChoice, TextChoice
from stateline.entrypoints.server.media import Media
from stateline.entrypoints.server.options import Options
from stateline.entrypoints.server.refusals import FieldError, Refusal
from stateline.entrypoints.server.reply import Reply
from stateline.entrypoints.server.sampling import requested_form, sampling_params
from stateline.errors import InvalidArgumentError
from stateline.frontend.prompts import Prompt, Truncation, tokenize_prompts
from stateline.frontend.request_state import RequestState
from stateline.frontend.tokenization.tokenizer import Tokenizer, require_tokenizer
from stateline.frontend.validation import check_context_length, check_in_vocabulary
from stateline.parsers import TAGS, ReplyParser
from stateline.sampling_params import SamplingParams


class Service:
    """Work that grows with a request's size runs in threads, to keep the streams flowing."""

    def __init__(self, driver: AsyncEngine, options: Options, root: str) -> None:
        self.driver, self.options, self._root = driver, options, root
        self.name = options.served_model_name[0]
        self._created = int(time.time())
        self._defaults = driver.inputs.default_params()
        has_limit = driver.inputs.generation_config.get("max_new_tokens") is not None
        self._chat_tokens = self._defaults.max_tokens if has_limit else None
        added = driver.tokenizer.backend.get_added_tokens_decoder() if driver.tokenizer else {}
        self._tags_are_special = any(it.special and it.content in TAGS for it in added.values())
        self._media = Media(
            options.allowed_media_domains,
            options.allowed_local_media_path,
            0
            if driver.inputs.preprocessor.image_token_id is None
            else driver.facts.max_encoder_inputs,
        )

    async def complete(self, fields: Object, key: int | None = None) -> Reply:
        """`key` numbers the caller's API key. Requests with different ones share no cache."""
        return await asyncio.to_thread(self._complete, fields, key)

    async def chat(self, fields: Object, key: int | None = None) -> Reply:
        body = await asyncio.to_thread(self._read, Chat, fields)
        await self._media.load_into(body.messages)
        return await asyncio.to_thread(self._chat, body, key)

    def models(self) -> Object:
        return {"object": "list", "data": list(map(self.model, self.options.served_model_name))}

    def model(self, name: str) -> Object:
        self._check_served(name)
        return {
            "id": name,
            "object": "model",
            "created": self._created,
            "owned_by": "stateline",
            "root": self._root,
            "parent": None,
            "max_model_len": self.driver.facts.max_model_len,
        }

    def tokenize(self, fields: Object) -> Object:
        body = self._read(Tokenize, fields)
        tokenizer = require_tokenizer(self.driver.tokenizer, "Tokenising")
        if body.prompt is not None and body.messages:
            raise FieldError("messages", "Give prompt or messages, but not both.")
        if body.prompt is not None:
            adds = body.add_special_tokens is not False
            tokens = tokenizer.encode(body.prompt, add_special_tokens=adds)
        else:
            template, adds = self.options.chat_template, bool(body.add_special_tokens)
            tokens = conversations.render(body, tokenizer, template, adds).token_ids
        names = list(map(tokenizer.backend.id_to_token, tokens)) if body.return_token_strs else None
        return {
            "count": len(tokens),
            "max_model_len": self.driver.facts.max_model_len,
            "tokens": tokens,
            "token_strs": names,
        }

    def detokenize(self, fields: Object) -> Object:
        tokens = self._read(Detokenize, fields).tokens
        tokenizer = require_tokenizer(self.driver.tokenizer, "Detokenising")
        size = max(tokenizer.backend.get_vocab_size(), self.driver.facts.vocab_size)
        check_in_vocabulary("tokens", tokens, size)
        return {"prompt": _decode(tokenizer, tokens)}

    def tokenizer_info(self) -> Object:
        pretrained = require_tokenizer(self.driver.tokenizer, "This route").pretrained
        return {
            "tokenizer_class": type(pretrained).__name__,
            "chat_template": self.options.chat_template or pretrained.chat_template,
            **pretrained.special_tokens_map,
        }

    def _read(self, kind: type[AnyBody], fields: Object) -> AnyBody:
        body = read_body(kind, fields)
        if body.model:
            self._check_served(body.model)
        return body

    def _check_served(self, name: str) -> None:
        if name not in self.options.served_model_name:
            message = f"The model {name[:200]!r} isn't served. Use {self.name!r}."
            raise Refusal(404, message, "model_not_found")

    def _complete(self, fields: Object, key: int | None) -> Reply:
        body, tokenizer = self._read(Completion, fields), self.driver.tokenizer
        given: Any = body.prompt
        is_batch = isinstance(given, list) and given and not isinstance(given[0], int)
        listed = given if is_batch else [given]
        checks.integer("The number of prompts", len(listed), high=limits.PROMPTS)
        checks.integer("Prompts times n", len(listed) * body.n, high=limits.SEQUENCES)
        if body.max_tokens == 0 and not body.echo:
            raise InvalidArgumentError("max_tokens must be at least 1, unless echo is on.")
        if body.max_tokens == 0 and body.logprob_token_ids:
            message = "logprob_token_ids scores only the output, and max_tokens is 0."
            raise FieldError("logprob_token_ids", message)
        params = sampling_params(
            body,
            self._defaults,
            self.options.max_logprobs,
            max_tokens=self._defaults.max_tokens
            if body.max_tokens is None
            else max(body.max_tokens, 1),
            logprobs=body.logprobs,
            structured_outputs=requested_form(body),
        )
        if body.echo and body.logprobs is not None:
            params.prompt_logprobs = max(body.logprobs, body.prompt_logprobs or 0)
        prompts = tokenize_prompts(
            [each if isinstance(each, str) else {"prompt_token_ids": each} for each in listed],
            tokenizer,
            add_special_tokens=body.add_special_tokens,
            truncation=self._truncation(body),
        )
        jobs = self._prepare(body, prompts, params, key)
        for output in (job.output for job in jobs if body.echo):
            if output.prompt is None and tokenizer:
                output.prompt = _decode(tokenizer, output.prompt_token_ids)
        choices = [
            TextChoice(body, job, choice, place * body.n + choice, tokenizer)
            for place, job in enumerate(jobs)
            for choice in range(body.n)
        ]
        return Reply(body, body.model or self.name, jobs, choices)

    def _chat(self, body: Chat, key: int | None) -> Reply:
        options = self.options
        if body.echo:
            raise FieldError("echo", "echo isn't supported in a chat. Use /v1/completions.")
        if body.top_logprobs and not body.logprobs:
            raise FieldError("top_logprobs", 'top_logprobs needs "logprobs": true.')
        if body.tools and _is_auto(body.tool_choice) and not options.enable_auto_tool_choice:
            raise FieldError(
                "tool_choice",
                'tool_choice "auto" needs a server started with --enable-auto-tool-choice and '
                "--tool-call-parser.",
            )
        if body.max_completion_tokens is not None:
            body.max_tokens = body.max_completion_tokens
        prompt = conversations.render(
            body,
            self.driver.tokenizer,
            options.chat_template,
            body.add_special_tokens,
            self._truncation(body),
        )
        parser = ReplyParser(
            options.tool_call_parser,
            options.reasoning_parser,
            body.tools,
            prompt.text or "",
            tool_choice=body.tool_choice,
            parallel_tool_calls=body.parallel_tool_calls,
        )
        params = sampling_params(
            body,
            self._defaults,
            options.max_logprobs,
            max_tokens=self._chat_tokens if body.max_tokens is None else body.max_tokens,
            logprobs=body.top_logprobs if body.logprobs else None,
            structured_outputs=parser.structured_outputs(requested_form(body)),
        )
        if parser.needs_special_tokens and self._tags_are_special:
            params = replace(params, skip_special_tokens=False)
        prompt = prompt._replace(think_block=parser.think_block)
        (job,) = self._prepare(body, [prompt], params, key)
        choices = [ChatChoice(body, job, choice, parser.fork()) for choice in range(body.n)]
        return Reply(body, body.model or self.name, [job], choices)

    def _truncation(self, body: Generation) -> Truncation | None:
        if (kept := body.truncate_prompt_tokens) == 0:
            raise checks.invalid("truncate_prompt_tokens", "-1 or at least 1", kept)
        if kept == -1:  # as many as leave room for the output
            most = self.driver.facts.max_model_len
            kept = most and max(most - (body.max_tokens or 1), 1)
        return Truncation(kept, body.truncation_side) if kept else None

    def _prepare(
        self, body: Generation, prompts: list[Prompt], params: SamplingParams, key: int | None
    ) -> list[RequestState]:
        # A cache hit would tell the holder of one key what another has sent.
        salt = body.cache_salt if key is None else f"{key}:{body.cache_salt or ''}"
        prompts = [prompt._replace(cache_salt=salt) for prompt in prompts]
        jobs = self.driver.inputs.process(prompts, params)
        lengths = [len(job.output.prompt_token_ids) for job in jobs]
        check_context_length(max(lengths), body.max_tokens, self.driver.facts.max_model_len)
        if params.prompt_logprobs is not None:
            scores = sum(lengths) * body.n * (params.prompt_logprobs + 1)
            name = "The prompts' tokens, times n, times the log-probabilities of each,"
            checks.integer(name, scores, high=limits.PROMPT_LOGPROBS)
        if self.options.enable_log_requests:
            for prompt in prompts:
                logger.info("Prompt: %r, with %r", prompt.text or prompt.token_ids, params)
        return jobs


def _is_auto(tool_choice: str | Object) -> bool:
    match tool_choice:
        case "auto" | {"allowed_tools": {"mode": "auto"}}:
            return True
    return False


def _decode(tokenizer: Tokenizer, token_ids: list[int]) -> str:
    """Decode as a batch of one, since only that call releases the GIL."""
    return tokenizer.backend.decode_batch([token_ids], skip_special_tokens=False)[0]
