"""Finds the smallest set-ups that a model fits in."""

from collections.abc import Iterator
from dataclasses import replace
from math import ceil

from stateline.config.engine import EngineConfig
from stateline.distributed import Group, Ranks
from stateline.errors import InvalidArgumentError
from stateline.loading.files import ModelFiles
from stateline.models import most_stages, shard_model, tensor_sizes
from stateline.quantization.quant_config import online_formats
from stateline.tools.capacity.budget import Budget, make_budget, whole_model
from stateline.worker.startup.placement import weight_bytes

MOST_GPUS = 64
SMALL_STEP = 1536  # tokens: the server's default, which needs less working memory than LLM's
_GPUS_TO_A_MACHINE = 8  # layers are split only within one, where the links are fast
_USEFUL_LENGTH = 4096


def smallest_set_ups(failed: Budget, files: ModelFiles, gpu_bytes: int) -> list[Budget]:
    """List those with the fewest GPUs and those with the least offload, quantized and not."""
    search, asked = _Search(failed, files, gpu_bytes), failed.config
    configs = [asked]
    if not (asked.quantization or whole_model(asked, files).quant_config):
        configs += [replace(asked, quantization=name) for name in online_formats()]
    found = search.shorter() + search.smaller_steps()
    for config in configs:
        on_gpus = search.more_gpus(config)
        found += on_gpus + search.offloading(config)
        # Offload is also offered on the largest usual number of GPUs that is too few without it.
        between = range(gpus(config) + 1, gpus(on_gpus[0].config) if on_gpus else MOST_GPUS + 1)
        if usual := [s for s in search.splits(config) if gpus(s) in between and _is_usual(gpus(s))]:
            found += search.offloading(usual[-1])
    unique = {repr(budget.config): budget for budget in found}
    return sorted(unique.values(), key=lambda b: (gpus(b.config), b.config.cpu_offload_gb))


def useful_length(budget: Budget) -> int:
    """Return the length of a sequence that a set-up must hold to be offered."""
    usual = min(_USEFUL_LENGTH, budget.limits.max_model_len or _USEFUL_LENGTH)
    return budget.config.max_model_len or usual


def gpus(config: EngineConfig) -> int:
    return config.tensor_parallel_size * config.pipeline_parallel_size


def _is_usual(count: int) -> bool:
    return count in (1, 2, 4) or count % _GPUS_TO_A_MACHINE == 0


class _Search:
    """Varies one argument at a time of a set-up that doesn't fit."""

    def __init__(self, failed: Budget, files: ModelFiles, gpu_bytes: int) -> None:
        self.failed = failed
        self.files = files
        self.gpu_bytes = gpu_bytes
        self.length = useful_length(failed)
        whole = whole_model(failed.config, files)
        self.tensor_sizes = tensor_sizes(whole, _GPUS_TO_A_MACHINE)
        if whole.quant_config:
            self.tensor_sizes = [*filter(self._keeps_groups, self.tensor_sizes)]
        self.most_stages = most_stages(whole)

    def shorter(self) -> list[Budget]:
        """Offer a lower `max_model_len`, if that is all that is in the way."""
        if not self.failed.config.max_model_len:
            return []
        free = self._budget(replace(self.failed.config, max_model_len=None))
        if free.problem:
            return []
        return [self._budget(replace(free.config, max_model_len=free.limits.max_model_len))]

    def smaller_steps(self) -> list[Budget]:
        if self.failed.limits.max_num_batched_tokens <= SMALL_STEP:
            return []
        budget = self._budget(replace(self.failed.config, max_num_batched_tokens=SMALL_STEP))
        return [budget] if self._serves(budget) else []

    def splits(self, config: EngineConfig) -> Iterator[EngineConfig]:
        """Yield, for each number of GPUs, the split with the fewest pipeline stages."""
        for count in range(1, MOST_GPUS + 1):
            size = max(size for size in self.tensor_sizes if count % size == 0)
            if (stages := count // size) <= min(self.most_stages, _GPUS_TO_A_MACHINE):
                yield replace(config, tensor_parallel_size=size, pipeline_parallel_size=stages)

    def more_gpus(self, config: EngineConfig) -> list[Budget]:
        """Find the fewest GPUs that serve without offload, and the fewest of a usual number."""
        config = replace(config, cpu_offload_gb=0.0)
        found: list[Budget] = []
        weights = weight_bytes(whole_model(config, self.files), self.failed.dtype)
        for split in self.splits(config):
            usual = _is_usual(gpus(split))
            hopeful = weights < gpus(split) * self.failed.allowance and (usual or not found)
            if hopeful and self._serves(budget := self._budget(split)):
                found.append(budget)
                if usual:
                    break
        return found

    def offloading(self, config: EngineConfig) -> list[Budget]:
        """Find the fewest whole GiB to offload. It takes several tries: staging grows with it."""
        amount = 0.0
        while not self._serves(budget := self._budget(replace(config, cpu_offload_gb=amount))):
            stage = max(budget.stages, key=lambda stage: stage.needed)
            if stage.offloaded < amount * 2**30:  # nothing is left to offload
                return []
            sequence = stage.layout.sequence_pages(self.length) * stage.layout.page_bytes
            lacking = stage.needed + (config.kv_cache_memory_bytes or sequence) - budget.allowance
            if config.kv_cache_memory_bytes and lacking <= 0:  # offload can't enlarge that arena
                return []
            amount += max(ceil(lacking / 2**30), 1)
        return [budget]

    def _keeps_groups(self, tensor_size: int) -> bool:
        """Whether a split leaves large enough groups of a quantized checkpoint's columns."""
        try:
            shard_model(whole_model(self.failed.config, self.files), Ranks(Group(0, tensor_size)))
        except InvalidArgumentError:
            return False
        return True

    def _budget(self, config: EngineConfig) -> Budget:
        return make_budget(config, self.files, self.gpu_bytes)

    def _serves(self, budget: Budget) -> bool:
        """Whether it starts, and keeps a useful `max_model_len` once that is cut to what fits."""
        return not budget.problem and (budget.limits.max_model_len or self.length) >= self.length
