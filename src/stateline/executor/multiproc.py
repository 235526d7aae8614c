"""Workers in processes of their own, one for each rank, on this machine or through Ray."""

import itertools
import os
import time
import weakref
from collections.abc import Callable, Sequence
from dataclasses import replace
from importlib.util import find_spec
from pathlib import Path
from typing import Any, NoReturn

from stateline import errors
from stateline.cache.transfers import PageTransfer
from stateline.config import checks, plugins
from stateline.config.engine import EngineConfig
from stateline.console import logger
from stateline.distributed import Group, Ranks
from stateline.errors import EngineDeadError, InvalidArgumentError
from stateline.executor import rank_messages as messages
from stateline.executor.base import Executor
from stateline.executor.rank_launcher import Launcher, LocalLauncher, sharing_gpu
from stateline.executor.rank_sockets import RankSockets
from stateline.executor.supervisor import Supervisor
from stateline.loading.configured import build_configured
from stateline.loading.files import ModelFiles
from stateline.protocol.remote_errors import RemoteError
from stateline.protocol.worker_messages import GrammarBitmask, SchedulerOutput

STEP_TIMEOUT = "STATELINE_STEP_TIMEOUT"
JOIN_TIMEOUT = "STATELINE_JOIN_TIMEOUT"
_DEFAULT_SECONDS = {STEP_TIMEOUT: 300, JOIN_TIMEOUT: 120}
_JOIN_REMEDIES = {
    "gloo": "Check that the machines can reach each other on any port, or name their interface "
    "in GLOO_SOCKET_IFNAME.",
    "NCCL": "Run with NCCL_DEBUG=INFO to see where it stops. Between machines, name their "
    "interface in NCCL_SOCKET_IFNAME; within one, try NCCL_P2P_DISABLE=1.",
}
_LIFE_CHECK_SECONDS = 0.1
_BLAME_SECONDS = 0.5  # a rank whose peer was killed fails too, and may be heard of first


class Replies:
    """The ranks' replies to one call. If the engine drops this, they are discarded on arrival."""

    def __init__(self, executor: "MultiprocExecutor", expected: int) -> None:
        self._executor, self._expected = executor, expected
        self.by_rank: dict[int, Any] = {}
        self.errors: list[RemoteError] = []

    def have_come(self) -> bool:
        return len(self.by_rank) == self._expected

    def results(self) -> list[Any]:
        self._executor.listen_until(self.have_come)
        return [self.by_rank[rank] for rank in sorted(self.by_rank)]

    def result(self) -> Any:
        return self.results()[0]


class MultiprocExecutor(Executor):
    """Broadcasts each call to the ranks, and stops them all as soon as one fails or hangs."""

    def __init__(self, config: EngineConfig, files: ModelFiles) -> None:
        self._timeout, self._join_timeout = _seconds(STEP_TIMEOUT), _seconds(JOIN_TIMEOUT)
        self._joined: set[tuple[int, messages.Library]] = set()
        self._call_ids = itertools.count()
        self._replies = weakref.WeakValueDictionary[int, Replies]()
        self._logged: set[str] = set()
        self._failure: str | None = None
        self.ranks: list[messages.Started] = []

        _check_split(config, files)
        launcher = _reserve(config)
        self._supervisor = Supervisor(launcher)
        self._end_processes = weakref.finalize(self, self._supervisor.end)
        try:
            self._sockets = RankSockets(launcher.engine_host)
            self._disconnect = weakref.finalize(self, self._sockets.close)
            self._start(config, files, launcher)
        except BaseException:  # its traceback would keep this object, and so the ranks, alive
            self._end_processes()
            raise
        tightest = min(self.ranks, key=lambda started: started.pages)
        self.facts, self.layout, self.pages = tightest.facts, tightest.layout, tightest.pages

    def execute_model(self, step: SchedulerOutput) -> None:
        self._send(messages.ExecuteModel(step))

    def sample_tokens(self, bitmask: GrammarBitmask | None) -> Replies:
        return self._call(messages.SampleTokens(next(self._call_ids), bitmask), replies=1)

    def start_transfers(self, transfers: list[PageTransfer]) -> None:
        self._send(messages.StartTransfers(transfers))  # a reply would wait for the steps in flight

    def collective_rpc(
        self, method: str, args: Sequence[object] = (), reply_rank: int | None = None
    ) -> list[Any]:
        call = messages.Rpc(next(self._call_ids), method, list(args), reply_rank)
        return self._call(call, replies=len(self.ranks) if reply_rank is None else 1).results()

    def try_rpc(self, method: str, args: Sequence[object], timeout: float) -> list[Any]:
        call = messages.Rpc(next(self._call_ids), method, list(args), None, may_fail=True)
        replies, deadline = self._call(call, len(self.ranks)), time.monotonic() + timeout
        self.listen_until(lambda: replies.have_come() or time.monotonic() > deadline, timed=False)
        if not replies.have_come():
            self._fail(f"A call to the workers has outlasted its timeout of {timeout:g} seconds.")
        if replies.errors:
            raise replies.errors[0].rebuild()
        return replies.results()

    def shutdown(self) -> None:
        self._end_processes()

    def check_health(self) -> None:
        if self._failure:
            raise EngineDeadError(self._failure)
        if death := self._supervisor.death():
            self._fail(f"{death}.")

    def listen_until(self, done: Callable[[], bool], *, timed: bool = True) -> None:
        """Take in the ranks' reports until `done()`. If `timed`, a long silence is a hang."""
        last_heard = time.monotonic()
        while not done():
            self.check_health()
            if report := self._sockets.receive(_LIFE_CHECK_SECONDS):
                self._handle_report(report)
                last_heard = time.monotonic()
            elif timed and time.monotonic() - last_heard > self._timeout:
                self._fail(
                    f"A rank hangs: no step has finished in {self._timeout:g} seconds. "
                    f"If a step can take that long, raise {STEP_TIMEOUT}."
                )

    def _start(self, config: EngineConfig, files: ModelFiles, launcher: Launcher) -> None:
        resources = launcher.resources
        on_gpus = resources[0].gpu is not None
        config = replace(config, device="cuda" if on_gpus else "cpu")
        if sharing_gpu():
            share = config.gpu_memory_utilization / len(resources)
            config = replace(config, gpu_memory_utilization=share)
        nccl = on_gpus and not sharing_gpu()
        store, level = self._sockets.store_url, logger.getEffectiveLevel()
        self._supervisor.start(self._sockets.rank_arguments, self._sockets.rank_environment)
        self._await_connections(len(resources))
        self._send(
            messages.Start(
                config, files, resources, store, nccl, plugins.registered, level, Path.cwd()
            )
        )
        self._await_joining(resources, "gloo")
        if nccl:
            self._await_joining(resources, "NCCL")
        self.listen_until(lambda: len(self.ranks) == len(resources), timed=False)
        self.ranks.sort(key=lambda started: started.rank)
        logger.info(
            f"{len(resources)} rank(s) over {'NCCL' if nccl else 'gloo'}: "
            f"{config.pipeline_parallel_size} stage(s) of {config.tensor_parallel_size}"
        )

    def _await_connections(self, missing: int) -> None:
        deadline = time.monotonic() + self._join_timeout
        while missing:
            self.check_health()
            if self._sockets.accept(_LIFE_CHECK_SECONDS):
                missing -= 1
            elif time.monotonic() > deadline:
                self._fail(
                    f"{missing} rank(s) didn't connect in {self._join_timeout:g} seconds. "
                    "Every machine must be able to reach this one, on any port. "
                    f"If a process can take that long to start, raise {JOIN_TIMEOUT}."
                )

    def _await_joining(
        self, resources: list[messages.RankResources], library: messages.Library
    ) -> None:
        def late() -> list[int]:
            return [rank for rank in range(len(resources)) if (rank, library) not in self._joined]

        deadline = time.monotonic() + self._join_timeout
        self.listen_until(lambda: not late() or time.monotonic() > deadline, timed=False)
        if ranks := ", ".join(f"{rank} at {resources[rank].host}" for rank in late()):
            self._fail(
                f"The first collective over {library} hasn't finished in {self._join_timeout:g} "
                f"seconds on rank(s) {ranks}. {_JOIN_REMEDIES[library]} "
                f"If joining can take that long, raise {JOIN_TIMEOUT}."
            )

    def _call(self, call: messages.SampleTokens | messages.Rpc, replies: int) -> Replies:
        pending = self._replies[call.id] = Replies(self, replies)
        self._send(call)
        return pending

    def _send(self, call: messages.Call) -> None:
        self.check_health()
        self._sockets.send(call)

    def _handle_report(self, report: messages.Report) -> None:
        match report:
            case messages.Sampled() | messages.RpcReply():
                if replies := self._replies.get(report.call_id):
                    replies.by_rank[report.rank] = report.value
                    if isinstance(report, messages.RpcReply) and report.error:
                        replies.errors.append(report.error)
            case messages.Joined(rank, library):
                self._joined.add((rank, library))
            case messages.Started():
                self.ranks.append(report)
            case messages.Logged(level, message) if message not in self._logged:
                self._logged.add(message)
                logger.log(level, "%s", message)
            case messages.Failed(_, error_class, message, None):
                self._stop(message)
                raise getattr(errors, error_class)(message)
            case messages.Failed(rank, error_class, message, traceback):
                if death := self._supervisor.death(_BLAME_SECONDS):
                    self._fail(f"{death}.")
                logger.error("In rank %d:\n%s", rank, traceback)
                self._fail(f"Rank {rank} raised {error_class}: {message.rstrip('.')}.")

    def _fail(self, cause: str) -> NoReturn:
        self._stop(f"{cause} Every rank has been stopped, so start the engine again.")
        raise EngineDeadError(self._failure)

    def _stop(self, failure: str) -> None:
        self._failure = failure
        self._end_processes()
        self._disconnect()


def _check_split(config: EngineConfig, files: ModelFiles) -> None:
    """Refuse parallel sizes that don't divide the model, before any rank has started."""
    ranks = Ranks(Group(0, config.tensor_parallel_size), Group(0, config.pipeline_parallel_size))
    build_configured(config, files, ranks)


def _reserve(config: EngineConfig) -> Launcher:
    if config.distributed_executor_backend != "ray":
        return LocalLauncher(config)
    if not find_spec("ray"):
        raise InvalidArgumentError(
            "distributed_executor_backend='ray' needs Ray: pip install ray. "
            "On one machine, 'mp' does without it."
        )
    from stateline.executor.ray.cluster import RayLauncher

    return RayLauncher(config)


def _seconds(variable: str) -> float:
    given = os.environ.get(variable) or _DEFAULT_SECONDS[variable]
    try:
        seconds = float(given)
    except ValueError:
        raise checks.invalid(variable, "a number of seconds", given) from None
    return checks.number(variable, seconds, low=0, exclude_low=True)
