"""What an API must supply in order to be served."""

import asyncio
from abc import ABC, abstractmethod
from collections.abc import Iterator
from typing import ClassVar, Generic, Self, TypeVar

from pydantic import BaseModel

from stateline.entrypoints.server.generation.events import ChoiceDelta, Generation
from stateline.entrypoints.server.generation.request import GenerationRequest
from stateline.entrypoints.server.generation.service import GenerationService
from stateline.entrypoints.server.json_input import JsonObject
from stateline.errors import StatelineError

BodyT = TypeVar("BodyT")


class Codec(ABC, Generic[BodyT]):
    """Translates one request from its API's JSON, and its deltas into the API's reply.

    While a request runs, methods are called on the event loop. The iterators that they return may
    be consumed in a thread, so they must read only the deltas and the prompts, which don't change.
    """

    body_type: ClassVar[type[BaseModel]]  # for the OpenAPI document
    streams: bool
    forces_usage = False  # whether a stream reports usage, even if its request didn't ask

    def __init__(self, body: BodyT, generation: Generation) -> None:
        self.body, self.generation = body, generation

    @classmethod
    async def prepare(
        cls, service: GenerationService, fields: JsonObject, key_index: int | None, request_id: str
    ) -> Self:
        """Return the codec of a request that has passed every check, and is not yet queued."""
        body, request = await asyncio.to_thread(cls.decode, fields)
        request.request_id = request_id
        codec = cls(body, await service.prepare(request, key_index))
        codec.forces_usage = service.args.enable_force_include_usage
        return codec

    @classmethod
    @abstractmethod
    def decode(cls, fields: JsonObject) -> tuple[BodyT, GenerationRequest]: ...

    @staticmethod
    @abstractmethod
    def error_body(error: StatelineError) -> JsonObject: ...

    @classmethod
    def refusal_events(cls, fields: JsonObject, error: StatelineError) -> bytes | None:
        """Return a stream that reports why `prepare` failed, if clients need that, not a status."""
        return None

    @abstractmethod
    def reply(self, deltas: Iterator[ChoiceDelta]) -> JsonObject:
        """Return the plain reply. An array that is slow to write may be left as an iterator."""

    @abstractmethod
    def events(self, deltas: Iterator[ChoiceDelta], *, in_pieces: bool) -> Iterator[bytes]:
        """Return the deltas as server-sent events, `in_pieces` if they are large."""

    @abstractmethod
    def last_events(self, error: StatelineError | None) -> bytes:
        """Return what ends a stream that has finished, or failed."""
