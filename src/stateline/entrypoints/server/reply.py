"""One request that is ready to run, and the two ways to answer it."""

import asyncio
import time
import uuid
from collections.abc import Iterator, Sequence

from stateline.entrypoints.async_engine import OutputStream
from stateline.entrypoints.server.bodies import Chat, Generation, Object
from stateline.entrypoints.server.choices import Choice, NewOutput, about_prompt
from stateline.frontend.request_state import RequestState


class Reply:
    """Writes a request's choices as one object, or as a stream's chunks.

    Writing can be slow, with log-probabilities above all. So what is new is taken on the event
    loop, where the jobs change, and written by an iterator that a thread may consume.
    """

    def __init__(
        self, body: Generation, model: str, jobs: list[RequestState], choices: Sequence[Choice]
    ) -> None:
        self.jobs, self.choices, self.streams = jobs, choices, body.stream
        self._is_chat = chat = isinstance(body, Chat)
        self._head: Object = {
            "id": f"{'chatcmpl' if chat else 'cmpl'}-{body.request_id or uuid.uuid4().hex}",
            "object": "chat.completion" if chat else "text_completion",
            "created": int(time.time()),
            "model": model,
        }
        self._chunk_head = self._head | {"object": "chat.completion.chunk"} if chat else self._head
        self._said_once = about_prompt(body, jobs[0]) if chat else {}
        self._held: set[int] = set()
        self._ends_with_usage = body.stream_options.include_usage
        self._usage_throughout = body.stream_options.continuous_usage_stats
        self._prompt_tokens = sum(
            len(job.output.prompt_token_ids) + len(job.output.encoder_prompt_token_ids or ())
            for job in jobs
        )

    async def finished(self, run: OutputStream) -> Object:
        """Wait for the plain reply. Its `choices` are an iterator, which writes each in turn."""
        async for _ in run:
            pass
        taken = [(choice, choice.take()) for choice in self.choices]
        choices = (choice.write_whole(new) for choice, new in taken)
        return self._head | self._said_once | {"choices": choices, "usage": self._usage()}

    async def whole(self, run: OutputStream) -> Object:
        """Wait for the plain reply, with every choice written."""
        reply = await self.finished(run)
        return reply | {"choices": await asyncio.to_thread(list, reply["choices"])}

    def chunks(self, changed: list[int]) -> tuple[int, Iterator[Object]]:
        """Take what is new. Return how many tokens it describes, and the chunks that hold it."""
        places = sorted(self._held.union(changed))
        self._held = {at for at in places if self.choices[at].awaits_prompt_scores}
        taken = [
            (self.choices[at], self.choices[at].take()) for at in places if at not in self._held
        ]
        usage = {"usage": self._usage()} if self._usage_throughout else {}
        return sum(new.size for _, new in taken), self._write_chunks(taken, usage)

    def last_chunks(self) -> list[Object]:
        if not self._ends_with_usage:
            return []
        return [self._chunk_head | {"choices": [], "usage": self._usage()}]

    def _write_chunks(
        self, taken: list[tuple[Choice, NewOutput]], usage: Object
    ) -> Iterator[Object]:
        for choice, new in taken:
            said_once, self._said_once = self._said_once, {}
            yield {**self._chunk_head, "choices": [choice.write(new)], **said_once, **usage}

    def _usage(self) -> Object:
        written = sum(choice.tokens_taken for choice in self.choices)
        cached = sum(job.output.num_cached_tokens for job in self.jobs)
        usage = {
            "prompt_tokens": self._prompt_tokens,
            "completion_tokens": written,
            "total_tokens": self._prompt_tokens + written,
            "prompt_tokens_details": {"cached_tokens": cached},
        }
        if self._is_chat:
            thought = sum(map(self.jobs[0].reasoning_tokens, range(len(self.choices))))
            usage["completion_tokens_details"] = {"reasoning_tokens": thought}
        return usage
