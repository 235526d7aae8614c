"""Holds one rank's place in a Ray cluster, and is the parent of its process."""

import socket

import ray

from stateline.executor.process import RankProcess


class RankActor(RankProcess):
    def locate(self) -> tuple[str, str | None]:
        """The ids of its node and of its GPU."""
        gpus = ray.get_gpu_ids()
        return ray.get_runtime_context().get_node_id(), str(gpus[0]) if gpus else None

    def reserve_port(self, host: str) -> int:
        """A free port that the rank may listen on, and that the system gives to nobody else."""
        self._holder = socket.socket()
        self._holder.setsockopt(socket.SOL_SOCKET, socket.SO_REUSEADDR, 1)
        self._holder.bind((host, 0))
        return self._holder.getsockname()[1]
