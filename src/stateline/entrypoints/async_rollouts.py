"""Pausing, sleep and calls to the workers, for `AsyncLLM` and the server."""

import asyncio
from collections.abc import Coroutine, Iterable, Mapping
from typing import Any

from stateline.config import checks, rollouts
from stateline.entrypoints.async_engine import AsyncEngine
from stateline.errors import EngineUnavailableError
from stateline.protocol.engine_messages import EngineStatus

_PAUSED = "The engine is paused. Send the request again once it has resumed."
_WAIT_SECONDS = 0.01


class AsyncRollouts:
    """What a trainer asks of a streaming engine. The calls run one at a time, in their order."""

    def __init__(self, engine: AsyncEngine) -> None:
        self._engine = engine
        self._status = EngineStatus()
        self._refuses_while_paused = False
        self._turn = asyncio.Lock()

    async def pause_generation(self, *, mode: str = "abort", clear_cache: bool = True) -> None:
        """Stop generating. Open requests are aborted, waited for or kept, as `mode` says.

        With "keep", new requests wait too, and otherwise they are refused.
        """
        mode, clear_cache = rollouts.pause_mode(mode), checks.flag("clear_cache", clear_cache)
        await self._in_turn(self._stop(mode, "pause", clear_cache))

    async def resume_generation(self) -> None:
        await self.wake_up(["scheduling"])

    async def is_paused(self) -> bool:
        return self._status.is_sleeping

    async def sleep(
        self, level: int = 1, mode: str = "abort", reset_connector: bool = True
    ) -> None:
        """As `LLM.sleep`. `mode` says what becomes of requests, as in `pause_generation`."""
        level = rollouts.sleep_level(level, self._engine.config.enable_sleep_mode)
        await self._in_turn(self._stop(rollouts.pause_mode(mode), "sleep", level))

    async def wake_up(self, tags: Iterable[str] | None = None) -> bool:
        """As `LLM.wake_up`."""
        await self._in_turn(self._call("wake_up", rollouts.wake_tags(tags)))
        return not self._status.is_sleeping

    async def is_sleeping(self) -> bool:
        return self._status.is_sleeping

    async def collective_rpc(
        self,
        method: str,
        timeout: float | None = None,
        args: Iterable[object] = (),
        kwargs: Mapping[str, object] | None = None,
    ) -> list[Any]:
        """As `LLM.collective_rpc`. It runs between two steps."""
        call = rollouts.worker_call(method, timeout, args, kwargs)
        by_engine = await self._in_turn(self._call_every_replica(*call))
        return [result for results in by_engine for result in results]

    async def _in_turn(self, work: Coroutine[Any, Any, Any]) -> Any:
        """The work goes on if its caller is cancelled, or the status here would be out of date."""

        async def run() -> Any:
            async with self._turn:
                return await work

        return await asyncio.shield(run())

    async def _call_every_replica(self, *call: object) -> list[Any]:
        try:
            return await self._call("collective_rpc", *call)
        except Exception:
            if self._status.was_updated:  # or some replicas would answer with the old weights
                await self._call("note_missed_update")
            raise

    async def _stop(self, mode: str, method: str, argument: object) -> None:
        engine = self._engine
        self._refuses_while_paused = mode != "keep"
        engine.refusal = engine.refusal or (_PAUSED if self._refuses_while_paused else None)
        if mode == "abort":
            engine.abort_all()
        # Requests that were kept can't finish, so they aren't waited for.
        while mode == "wait" and engine.open_sequences and self._status.can_generate:
            await asyncio.sleep(_WAIT_SECONDS)
            engine.check_health()
        await self._call(method, argument)

    async def _call(self, method: str, *args: object) -> list[Any]:
        engine, could_generate = self._engine, self._status.can_generate
        try:
            return await engine.call(method, *args)
        finally:
            self._status = status = EngineStatus.worst_of(await engine.call("status"))
            self._refuses_while_paused &= status.is_paused
            engine.refusal = status.refusal or (_PAUSED if self._refuses_while_paused else None)
            if could_generate and status.refusal and not status.is_sleeping:  # an update has failed
                engine.end_streams(EngineUnavailableError(status.refusal))
