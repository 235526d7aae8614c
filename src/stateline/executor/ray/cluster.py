"""Ranks on the nodes of a Ray cluster. Ray places and watches them; steps don't go through it."""

import atexit
from concurrent.futures import Future
from contextlib import ExitStack
from threading import Lock
from typing import Any

import ray
import torch
from ray.util.placement_group import PlacementGroup, placement_group, remove_placement_group
from ray.util.scheduling_strategies import PlacementGroupSchedulingStrategy

from stateline.config.engine import EngineConfig
from stateline.errors import EngineDeadError
from stateline.executor.rank_launcher import LOOPBACK, sharing_gpu, too_few
from stateline.executor.rank_messages import RankResources
from stateline.executor.ray.actor import RankActor
from stateline.executor.ray.session import connected

_PLACEMENT_SECONDS = 10  # what another engine has just given back takes a moment to show
_ACTOR_SECONDS = 120
_KILL_SECONDS = 10


class RayLauncher:
    """A `Launcher` that reserves a placement group, with one actor as each rank's parent."""

    def __init__(self, config: EngineConfig) -> None:
        self._actors: list[Any] = []
        self._started: list[Any] = []
        self._group: PlacementGroup | None = None
        self._connection = ExitStack()
        self._releasing = Lock()
        ranks = config.tensor_parallel_size * config.pipeline_parallel_size
        self._connection.enter_context(connected(ranks))
        atexit.register(self.release)  # it runs before Ray's own, which disconnects
        try:
            nodes = {node["NodeID"]: node for node in ray.nodes() if node["Alive"]}
            self._reserve(config, ranks, [node["Resources"] for node in nodes.values()])
            self._assign_resources(nodes)
        except BaseException:
            self.release()
            raise

    def start(self, rank: int, arguments: list[str], environment: dict[str, str]) -> Future[str]:
        actor = self._actors[rank]
        self._get([actor.start.remote(arguments, environment | self._environments[rank])])
        self._started.append(actor)
        return actor.wait.remote().future()

    def release(self) -> None:
        with self._releasing, self._connection:
            atexit.unregister(self.release)
            group, self._group = self._group, None
            if group and ray.is_initialized():  # or a call would start another Ray
                if kills := [actor.end.remote() for actor in self._started]:
                    ray.wait(kills, num_returns=len(kills), timeout=_KILL_SECONDS)
                remove_placement_group(group)  # which ends its actors

    def _reserve(self, config: EngineConfig, ranks: int, nodes: list[dict[str, float]]) -> None:
        """Make the placement group and the actors, with each stage on one node if that fits."""
        has_gpus = any(node.get("GPU") for node in nodes)
        kind = "GPU" if config.device == "cuda" or (config.device == "auto" and has_gpus) else "CPU"
        share = (100 // config.num_devices) / 100 if kind == "GPU" and sharing_gpu() else 1
        room = [int(node.get(kind, 0) / share) for node in nodes]
        if sum(room) < config.num_devices:
            remedy = "add nodes to a cluster and name it in RAY_ADDRESS"
            raise too_few(config, f"{kind}s", f"Ray has {sum(room)}", remedy)

        for size in _bundle_sizes(config.tensor_parallel_size, ranks, room):
            self._group = placement_group([{kind: size * share}] * (ranks // size), "PACK")
            if self._group.wait(_PLACEMENT_SECONDS):
                break
            remove_placement_group(self._group)
        else:
            self._group = None
            found = f"too many of Ray's {sum(room)} are in use"
            raise too_few(config, f"{kind}s", found, "end the jobs that hold them")

        amounts = {"num_cpus": 0, "num_gpus": share} if kind == "GPU" else {"num_cpus": 1}
        for rank in range(ranks):
            place = PlacementGroupSchedulingStrategy(self._group, rank // size)
            # One of its threads waits for the process, while another may kill it.
            options = {"scheduling_strategy": place, "max_concurrency": 2, **amounts}
            self._actors.append(ray.remote(RankActor).options(**options).remote())

    def _assign_resources(self, nodes: dict[str, Any]) -> None:
        places = self._get([actor.locate.remote() for actor in self._actors])
        here = ray.get_runtime_context().get_node_id()
        all_here = all(node == here for node, _ in places)
        self.engine_host = None if all_here else nodes[here]["NodeManagerAddress"]
        self.resources: list[RankResources] = []
        self._environments: list[dict[str, str]] = []
        for node, gpu in places:
            neighbours = [their_gpu for their_node, their_gpu in places if their_node == node]
            # NCCL's direct copies need a rank to see its neighbours' GPUs, which Ray hides.
            visible = sorted(set(filter(None, neighbours)))
            cores = torch.get_num_threads() if all_here else nodes[node]["Resources"].get("CPU", 1)
            host = LOOPBACK if all_here else nodes[node]["NodeManagerAddress"]
            threads = max(1, int(cores) // len(neighbours))
            self.resources.append(RankResources(host, visible.index(gpu) if gpu else None, threads))
            self._environments.append({"CUDA_VISIBLE_DEVICES": ",".join(visible)})

    def _get(self, references: list[Any]) -> list[Any]:
        try:
            return ray.get(references, timeout=_ACTOR_SECONDS)
        except ray.exceptions.RayError as error:
            raise EngineDeadError(
                "Ray couldn't start a rank. Check that every node has this version of "
                f"Stateline. Ray says: {error}"
            ) from None


def _bundle_sizes(tensor: int, ranks: int, room: list[int]) -> list[int]:
    """The equal parts of a stage that nodes with this much room could hold, largest first."""
    divisors = [size for size in range(tensor, 0, -1) if tensor % size == 0]
    return [size for size in divisors if sum(each - each % size for each in room) >= ranks]
