"""Holds one rank's place in a Ray cluster, and is the parent of its process."""

import ray

from stateline.executor.rank_process import RankProcess


class RankActor(RankProcess):
    def locate(self) -> tuple[str, str | None]:
        """The ids of its node and of its GPU."""
        gpus = ray.get_gpu_ids()
        return ray.get_runtime_context().get_node_id(), str(gpus[0]) if gpus else None
