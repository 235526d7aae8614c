"""What each route does, apart from HTTP, so that a batch file gets the same answers."""

import asyncio
import time
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import replace
from functools import partial
from typing import Any

from stateline import checks
from stateline.async_driver import AsyncDriver, Run
from stateline.console import logger
from stateline.errors import InvalidArgumentError, UnsupportedArgumentError
from stateline.frontend.job import Job
from stateline.frontend.prompts import Prompt, read_prompts
from stateline.frontend.tokenizer import require_tokenizer
from stateline.frontend.validation import check_in_vocabulary
from stateline.parsers import TAGS, ReplyParser
from stateline.sampling_params import SamplingParams
from stateline.server import conversations, limits
from stateline.server.bodies import (
    AnyBody,
    Chat,
    Completion,
    Detokenize,
    Generation,
    Object,
    Tokenize,
    read_body,
)
from stateline.server.choices import ChatChoice, TextChoice
from stateline.server.media import Media
from stateline.server.options import Options
from stateline.server.refusals import Refusal
from stateline.server.reply import Reply
from stateline.server.sampling import requested_form, sampling_params


class Service:
    """Work that grows with a request's size runs in threads, to keep the streams flowing."""

    def __init__(self, driver: AsyncDriver, options: Options, root: str) -> None:
        self.driver, self.options, self._root = driver, options, root
        self.name = options.served_model_name[0]
        self._created = int(time.time())
        self._defaults = driver.default_params()
        has_limit = driver.generation_config.get("max_new_tokens") is not None
        self._chat_tokens = self._defaults.max_tokens if has_limit else None
        added = driver.tokenizer.backend.get_added_tokens_decoder() if driver.tokenizer else {}
        self._tags_are_special = any(it.special and it.content in TAGS for it in added.values())
        self._media = Media(
            options.allowed_media_domains,
            options.allowed_local_media_path,
            0 if driver.reader.image_token_id is None else driver.facts.max_encoder_inputs,
        )

    async def complete(self, fields: Object) -> Reply:
        return await asyncio.to_thread(self._complete, fields)

    async def chat(self, fields: Object) -> Reply:
        body = await asyncio.to_thread(self._read, Chat, fields)
        await self._media.load_into(body.messages)
        return await asyncio.to_thread(self._chat, body)

    def check_room(self, sequences: int) -> None:
        most = self.options.max_queued_sequences
        checks.integer("The number of sequences in a request", sequences, high=most)
        if self.driver.open_sequences + sequences > most:
            raise Refusal(429, f"The queue is full, at {most} sequences. Try again shortly.")

    @contextmanager
    def running(self, reply: Reply) -> Iterator[Run]:
        self.check_room(len(reply.choices))
        with self.driver.running(reply.jobs) as run:
            yield run

    def models(self) -> Object:
        card = {
            "object": "model",
            "created": self._created,
            "owned_by": "stateline",
            "root": self._root,
            "parent": None,
            "max_model_len": self.driver.facts.max_model_len,
        }
        names = self.options.served_model_name
        return {"object": "list", "data": [{"id": name} | card for name in names]}

    def tokenize(self, fields: Object) -> Object:
        body = self._read(Tokenize, fields)
        tokenizer = require_tokenizer(self.driver.tokenizer, "Tokenising")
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
        backend = require_tokenizer(self.driver.tokenizer, "Detokenising").backend
        size = max(backend.get_vocab_size(), self.driver.facts.vocab_size)
        check_in_vocabulary("tokens", tokens, size)
        return {"prompt": backend.decode(tokens, skip_special_tokens=False)}

    def tokenizer_info(self) -> Object:
        pretrained = require_tokenizer(self.driver.tokenizer, "This route").pretrained
        return {
            "tokenizer_class": type(pretrained).__name__,
            "chat_template": self.options.chat_template or pretrained.chat_template,
            **pretrained.special_tokens_map,
        }

    def _read(self, kind: type[AnyBody], fields: Object) -> AnyBody:
        body = read_body(kind, fields)
        if body.model and body.model not in self.options.served_model_name:
            raise Refusal(404, f"The model {body.model[:200]!r} isn't served. Use {self.name!r}.")
        return body

    def _complete(self, fields: Object) -> Reply:
        body, tokenizer = self._read(Completion, fields), self.driver.tokenizer
        given: Any = body.prompt
        is_batch = isinstance(given, list) and given and not isinstance(given[0], int)
        listed = given if is_batch else [given]
        checks.integer("The number of prompts", len(listed), high=limits.PROMPTS)
        checks.integer("Prompts times n", len(listed) * body.n, high=limits.SEQUENCES)
        if body.max_tokens == 0 and not body.echo:
            raise InvalidArgumentError("max_tokens must be at least 1, unless echo is on.")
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
        prompts = read_prompts(
            [each if isinstance(each, str) else {"prompt_token_ids": each} for each in listed],
            tokenizer,
            add_special_tokens=body.add_special_tokens,
        )
        jobs = self._prepare(body, prompts, params)
        for output in (job.output for job in jobs if body.echo):
            if output.prompt is None and tokenizer:
                output.prompt = tokenizer.backend.decode(output.prompt_token_ids, False)
        choices = [
            TextChoice(body, job, choice, place * body.n + choice, tokenizer)
            for place, job in enumerate(jobs)
            for choice in range(body.n)
        ]
        return Reply(body, body.model or self.name, jobs, choices)

    def _chat(self, body: Chat) -> Reply:
        options = self.options
        if body.echo:
            raise UnsupportedArgumentError("echo isn't supported in a chat. Use /v1/completions.")
        if body.tools and body.tool_choice == "auto" and not options.enable_auto_tool_choice:
            raise InvalidArgumentError(
                'tool_choice "auto" needs a server started with --enable-auto-tool-choice and '
                "--tool-call-parser."
            )
        if body.max_completion_tokens is not None:
            body.max_tokens = body.max_completion_tokens
        prompt = conversations.render(
            body, self.driver.tokenizer, options.chat_template, body.add_special_tokens
        )
        new_parser = partial(
            ReplyParser,
            options.tool_call_parser,
            options.reasoning_parser,
            body.tools,
            prompt.text or "",
            tool_choice=body.tool_choice,
            parallel_tool_calls=body.parallel_tool_calls,
        )
        parsers = [new_parser() for _ in range(body.n)]
        params = sampling_params(
            body,
            self._defaults,
            options.max_logprobs,
            max_tokens=self._chat_tokens if body.max_tokens is None else body.max_tokens,
            logprobs=body.top_logprobs if body.logprobs else None,
            structured_outputs=parsers[0].structured_outputs(requested_form(body)),
        )
        if parsers[0].needs_special_tokens and self._tags_are_special:
            params = replace(params, skip_special_tokens=False)
        (job,) = self._prepare(body, [prompt], params)
        choices = [ChatChoice(body, job, choice, parser) for choice, parser in enumerate(parsers)]
        return Reply(body, body.model or self.name, [job], choices)

    def _prepare(
        self, body: Generation, prompts: list[Prompt], params: SamplingParams
    ) -> list[Job]:
        most, wanted = self.driver.facts.max_model_len, body.max_tokens or 1
        if (kept := body.truncate_prompt_tokens) == 0:
            raise checks.invalid("truncate_prompt_tokens", "-1 or at least 1", kept)
        if kept == -1:
            kept = most and max(most - wanted, 1)
        if kept:
            prompts = [_last_tokens(prompt, kept) for prompt in prompts]
        if params.prompt_logprobs is not None:
            scores = sum(len(each.token_ids) for each in prompts) * (params.prompt_logprobs + 1)
            name = "The prompts' tokens, times n, times the log-probabilities of each,"
            checks.integer(name, scores * body.n, high=limits.PROMPT_LOGPROBS)
        prompts = [prompt._replace(cache_salt=body.cache_salt) for prompt in prompts]
        jobs = self.driver.prepare(prompts, params)
        longest = max(len(job.output.prompt_token_ids) for job in jobs)
        if most and longest + wanted > most:
            raise InvalidArgumentError(
                f"This model's maximum context length is {most} tokens, and the request has "
                f"{longest} in its prompt and asks for {wanted} more. Lower one of them."
            )
        if self.options.enable_log_requests:
            for prompt in prompts:
                logger.info("Prompt: %r, with %r", prompt.text or prompt.token_ids, params)
        return jobs


def _last_tokens(prompt: Prompt, count: int) -> Prompt:
    if len(prompt.token_ids) <= count:
        return prompt
    return prompt._replace(text=None, token_ids=prompt.token_ids[-count:], boundaries=())
