"""All that a worker decides before it loads a weight."""

from collections.abc import Callable
from dataclasses import replace
from functools import cached_property, partial

import torch

from stateline.cache.specs import Precision
from stateline.config.engine import DTypeName, EngineConfig
from stateline.distributed import Ranks
from stateline.kernels import Arena
from stateline.loading.configured import build_configured
from stateline.loading.files import ModelFiles
from stateline.loading.loader import adopt_stored_formats
from stateline.models import Model, shard_model
from stateline.protocol.worker_messages import ModelFacts
from stateline.worker.lora.slots import AdapterSlots
from stateline.worker.lora.targets import describe_targets, slot_bytes
from stateline.worker.model_runner import ModelRunner
from stateline.worker.sleep.sleep_memory import SleepMemory
from stateline.worker.spec_decode.draft_model import DraftModel, open_draft
from stateline.worker.startup import device as devices
from stateline.worker.startup import model_sizes, placement
from stateline.worker.startup.sizing import (
    Limits,
    host_pages,
    requested_limits,
    stage_layouts,
)


class WorkerSetup:
    """A rank's device, dtypes and kernels, its shard of the model, and the layout of its pages.

    It is worked out from the configs and, if the checkpoint is quantized, the list of its tensors.
    So what can't work is refused before weights load.
    """

    def __init__(
        self, config: EngineConfig, files: ModelFiles, ranks: Ranks, has_tower: bool = True
    ) -> None:
        self.config, self.files, self.ranks = config, files, ranks
        self.device = devices.choose_device(config)
        self.sleep_memory = SleepMemory(self.device) if config.enable_sleep_mode else None
        whole = build_configured(config, files, has_tower=has_tower)
        placement.choose_format(whole, config)
        draft = open_draft(config, whole)
        draft_model = draft.model if draft else None
        self.kernels = devices.choose_kernels(config, self.device)
        self.requested = requested_limits(config, whole, draft_model, self.device.type)
        for model, own_files in filter(None, [(whole, files), draft]):
            adopt_stored_formats(model, own_files, config.load_format)
        self.dtypes = self._choose_dtypes(whole)
        devices.require_invariance(self.kernels, self.device, self.dtypes["model"])
        self._whole_facts = self._describe(whole, draft)

        tensor = replace(ranks.tensor, ordered=config.batch_invariant)
        self.model = shard_model(whole, replace(ranks, tensor=tensor))
        placement.choose_homes(self.model, config, self.dtypes["model"])
        self.draft = draft if ranks.pipeline.is_first else None
        layouts = stage_layouts(config, self.model, draft_model, self.dtypes)
        self.layout = layouts[ranks.pipeline.rank]
        self.host_pages = host_pages(config, layouts)
        on_host = self.host_pages * self.layout.page_bytes
        placement.require_host_memory(self.model, config, self.dtypes["model"], on_host, ranks)
        self.weight_bytes = self._weight_bytes(self.model, self.draft)
        self.weight_bytes += slot_bytes(self.model, config.lora, self.dtypes["model"])
        self.weight_bytes_by_rank = ranks.gather(self.weight_bytes)

        capturable = self.device.type == "cuda" and self.kernels.name == "triton"
        self.wants_graphs = capturable and not config.enforce_eager
        self.uses_graphs = self.wants_graphs and ranks.tensor.capturable

    @cached_property
    def adapters(self) -> AdapterSlots | None:
        """Allocated at the first use. Sleep discards them, and the next scheduler fills them."""
        if not (lora := self.config.lora):
            return None
        slots = AdapterSlots(self.model.decoder, lora, self.dtypes["model"], self.device)
        if self.sleep_memory:
            factors = (factor for own in slots.weights.values() for factor in (own.a, own.b))
            self.sleep_memory.adopt(factors, "weights")
        return slots

    def make_runner(
        self, pages: int, limits: Limits, arena_bytes: torch.Tensor | None = None
    ) -> ModelRunner:
        """Return a runner over an arena of so many pages, which is new or in `arena_bytes`."""
        rows, length = limits.max_num_seqs, limits.max_model_len or 0
        arena = Arena(
            self.layout,
            pages,
            rows,
            length,
            self.dtypes,
            self.device,
            limits.max_encoded,
            arena_bytes,
            self.requested.max_model_len,
        )
        draft = self.draft.model.decoder if self.draft else None
        speculation, mode = self.config.speculative_config, self.config.logprobs_mode
        decoder = self.model.decoder
        return ModelRunner(decoder, self.kernels, arena, speculation, draft, mode, self.adapters)

    def facts(self, limits: Limits, pages: int) -> ModelFacts:
        return self._whole_facts(
            max_model_len=limits.max_model_len,
            max_num_seqs=limits.max_num_seqs,
            max_num_batched_tokens=limits.max_num_batched_tokens,
            max_encoder_inputs=limits.max_encoder_inputs,
            uses_graphs=self.uses_graphs,
            pages=pages,
            page_tokens=self.layout.page_tokens,
            host_pages=self.host_pages,
        )

    def _choose_dtypes(self, model: Model) -> dict[Precision, torch.dtype]:
        """On a CPU, "auto" upcasts to float32 only if every rank has room."""
        dtypes = devices.choose_dtypes(self.config, model, self.device)
        itemsize = dtypes["model"].itemsize
        if min(self.ranks.gather(itemsize)) == itemsize:
            return dtypes
        stored: DTypeName = "float16" if model.dtype == torch.float16 else "bfloat16"
        return devices.choose_dtypes(replace(self.config, dtype=stored), model, self.device)

    def _weight_bytes(self, model: Model, draft: DraftModel | None) -> int:
        models = [model, draft.model] if draft else [model]
        return sum(placement.weight_bytes(model, self.dtypes["model"]) for model in models)

    def _describe(self, model: Model, draft: DraftModel | None) -> Callable[..., ModelFacts]:
        """Measure the model before it is sharded. The result takes the limits, which come later."""
        decoder, dtypes = model.decoder, self.dtypes
        return partial(
            ModelFacts,
            architecture=model.architecture,
            device=str(self.device),
            device_name=devices.device_name(self.device),
            dtype=devices.dtype_name(dtypes["model"]),
            state_dtype=devices.dtype_name(dtypes["state"]),
            kv_cache_dtype=self.config.kv_cache_dtype,
            preprocessor=model.preprocessor,
            text_only_because=model.text_only_because,
            vocab_size=decoder.vocab_size,
            lora_targets=describe_targets(model, lora) if (lora := self.config.lora) else None,
            weight_bytes=self._weight_bytes(model, draft),
            **model_sizes.weight_sizes(decoder, dtypes["model"]),
            **model_sizes.pruned_sizes(decoder),
            **model_sizes.memory_sizes(decoder, dtypes),
        )
