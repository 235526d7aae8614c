"""One request that is ready to run, and the two ways to answer it."""

import asyncio
import time
import uuid
from collections.abc import Sequence

import msgspec

from stateline.async_driver import Run
from stateline.frontend.job import Job
from stateline.server.bodies import Chat, Generation, Object
from stateline.server.choices import Choice, about_prompt

END_OF_STREAM = b"data: [DONE]\n\n"


def event(content: Object) -> bytes:
    return b"data: %b\n\n" % msgspec.json.encode(content)


class Reply:
    def __init__(
        self, body: Generation, model: str, jobs: list[Job], choices: Sequence[Choice]
    ) -> None:
        self.jobs, self.choices, self.streams = jobs, choices, body.stream
        chat = isinstance(body, Chat)
        self._head: Object = {
            "id": f"{'chatcmpl' if chat else 'cmpl'}-{uuid.uuid4().hex}",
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

    async def whole(self, run: Run) -> Object:
        async for _ in run:
            pass
        # A batch's log-probabilities can take long enough to stall the streams.
        choices = await asyncio.to_thread(lambda: [choice.whole() for choice in self.choices])
        return self._head | self._said_once | {"choices": choices, "usage": self._usage()}

    def events(self, changed: list[int]) -> bytes:
        places = sorted(self._held.union(changed))
        self._held = {at for at in places if self.choices[at].awaits_prompt_scores}
        pieces = [self.choices[at].news() for at in places if at not in self._held]
        chunks = [self._chunk_head | {"choices": [piece]} for piece in pieces]
        if chunks and self._said_once:
            chunks[0] |= self._said_once
            self._said_once = {}
        if self._usage_throughout:
            usage = {"usage": self._usage()}
            chunks = [chunk | usage for chunk in chunks]
        return b"".join(map(event, chunks))

    def last_events(self) -> bytes:
        if not self._ends_with_usage:
            return END_OF_STREAM
        return event(self._chunk_head | {"choices": [], "usage": self._usage()}) + END_OF_STREAM

    def _usage(self) -> Object:
        written = sum(choice.tokens_written for choice in self.choices)
        cached = sum(job.output.num_cached_tokens for job in self.jobs)
        return {
            "prompt_tokens": self._prompt_tokens,
            "completion_tokens": written,
            "total_tokens": self._prompt_tokens + written,
            "prompt_tokens_details": {"cached_tokens": cached},
        }
