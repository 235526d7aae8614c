"""Owns a device: loads the model onto it, sizes the arena, and runs the steps."""

import logging
from collections.abc import Iterator
from contextlib import contextmanager
from math import prod

import torch

from stateline.cache.layout import lay_out
from stateline.config import EngineConfig
from stateline.distributed import ALONE, Ranks
from stateline.errors import NotEnoughMemoryError
from stateline.kernels import Arena
from stateline.layers.attention import PagedAttention
from stateline.layers.weight import weights_of
from stateline.loading.files import ModelFiles
from stateline.models import build_model
from stateline.plan import ModelFacts, StepPlan, TokenMasks
from stateline.worker import device as devices
from stateline.worker.draft import open_draft
from stateline.worker.placement import place_weights, weight_bytes
from stateline.worker.rehearsal import rehearse
from stateline.worker.results import PendingResult
from stateline.worker.runner import Runner
from stateline.worker.sizing import Limits, fit, readable, requested_limits

logger = logging.getLogger("stateline")

_GRAPH_RESERVE = 512 * 2**20  # graphs hold the arena's address, so they come after it is sized


class Worker:
    def __init__(self, config: EngineConfig, files: ModelFiles, ranks: Ranks = ALONE) -> None:
        self.config = config
        self.ranks = ranks
        self.device = devices.choose_device(config)
        self.model = build_model(files.config, config.hf_overrides)
        self.draft = open_draft(config, self.model)
        self.dtypes = devices.choose_dtypes(config, self.model, self.device)
        self.kernels_name, self.kernels = devices.choose_kernels(config, self.device)
        # A draft model keeps in step with its target, so the two share every page.
        models = [self.model, self.draft.model] if self.draft else [self.model]
        specs = [spec for model in models for spec in model.decoder.memory_specs()]
        itemsizes = {precision: dtype.itemsize for precision, dtype in self.dtypes.items()}
        self.layout = lay_out(specs, itemsizes, config.drafts)
        self.weight_bytes = sum(weight_bytes(model, self.dtypes["model"]) for model in models)
        requested = requested_limits(config, self.model, self.device.type)

        with self._on_device(), self._explaining_out_of_memory():
            room = self._load(files, requested)
            self.pages, limits = fit(config, requested, self.layout, room)
            self.runner = self._runner(self.pages, limits)
            if self._uses_graphs:
                self.runner.capture_graphs(limits.max_num_seqs, limits.max_num_batched_tokens)
        self.facts = self._facts(limits)
        self._report(requested, limits)

    def __del__(self) -> None:
        # Torch's allocator would keep the memory from other programs.
        self.__dict__.clear()
        if torch is not None and torch.cuda.is_initialized():
            torch.cuda.empty_cache()

    def submit(self, plan: StepPlan) -> PendingResult:
        with self._on_device():
            return self.runner.submit(plan)

    def launch(self, plan: StepPlan) -> None:
        with self._on_device():
            self.runner.launch(plan)

    def drafts(self) -> dict[int, list[int]]:
        with self._on_device():
            return self.runner.drafts()

    def sample(self, masks: TokenMasks | None) -> PendingResult:
        with self._on_device():
            return self.runner.sample(masks)

    @property
    def _uses_graphs(self) -> bool:
        capturable = self.device.type == "cuda" and self.kernels_name == "triton"
        return capturable and not self.config.enforce_eager

    def _load(self, files: ModelFiles, limits: Limits) -> int:
        """Load the weights, and return the bytes that are left for the arena."""
        config, on_gpu = self.config, self.device.type == "cuda"
        if on_gpu:
            torch.cuda.empty_cache()
        free = allowance = devices.free_bytes(self.device)
        if on_gpu and config.kv_cache_memory_bytes is None:
            total = torch.cuda.mem_get_info(self.device)[1]
            allowance = min(free, int(config.gpu_memory_utilization * total))
        self._require(self.weight_bytes + (config.kv_cache_memory_bytes or 0), allowance, free)

        for model, source in filter(None, [(self.model, files), self.draft]):
            place_weights(model, source, config, self.device, self.dtypes["model"], self.kernels)
        if not on_gpu:
            return config.kv_cache_memory_bytes or (free - self.weight_bytes) // 2
        torch.cuda.empty_cache()
        rehearse(self._runner(1, limits), limits)
        # The allocator still holds all that the rehearsal needed.
        used = free - devices.free_bytes(self.device)
        torch.cuda.empty_cache()
        return config.kv_cache_memory_bytes or allowance - used - _GRAPH_RESERVE

    def _require(self, needed: int, allowance: int, free: int) -> None:
        if needed <= allowance:
            return
        dtype, what = _dtype_name(self.dtypes["model"]), "The weights"
        remedies = ["choose a smaller model"]
        if dtype == "float32":
            remedies.append("pass dtype='bfloat16'")
        if self.config.kv_cache_memory_bytes:
            what = "The weights and the arena"
            remedies.append("lower kv_cache_memory_bytes")
        remedies.append("raise gpu_memory_utilization" if needed <= free else "free some memory")
        raise NotEnoughMemoryError(
            f"{what} need {readable(needed)} in {dtype}, but only {readable(allowance)} can be "
            f"used on {self.device}. You could {', or '.join(reversed(remedies))}."
        )

    def _runner(self, pages: int, limits: Limits) -> Runner:
        rows, length = limits.max_num_seqs, limits.max_model_len or 0
        arena = Arena(
            self.layout, pages, rows, length, self.dtypes, self.device, limits.max_encoded
        )
        draft = self.draft.model.decoder if self.draft else None
        return Runner(
            self.model.decoder, self.kernels, arena, self.config.speculative_config, draft
        )

    @contextmanager
    def _on_device(self) -> Iterator[None]:
        index = self.device.index if self.device.type == "cuda" else -1  # -1 selects nothing
        with torch.inference_mode(), torch.cuda.device(index):
            yield

    @contextmanager
    def _explaining_out_of_memory(self) -> Iterator[None]:
        try:
            yield
        except torch.OutOfMemoryError as error:
            raise NotEnoughMemoryError(
                f"{self.device} ran out of memory while starting: the weights take "
                f"{readable(self.weight_bytes)}, and a step needs room beside them. Free some "
                "memory, or lower max_num_batched_tokens, max_num_seqs or kv_cache_memory_bytes."
            ) from error

    def _facts(self, limits: Limits) -> ModelFacts:
        decoder, layout = self.model.decoder, self.layout
        attention = [
            layer.config for layer in decoder.modules() if isinstance(layer, PagedAttention)
        ]
        checkpoints = [spec for spec in layout.tiles if spec.precision == "state"]
        state_elements = sum(spec.count * prod(spec.shape) for spec in checkpoints)
        kv_elements = sum(2 * spec.heads * spec.head_size for spec in layout.kv_offsets)
        return ModelFacts(
            architecture=self.model.architecture,
            device=str(self.device),
            device_name=devices.device_name(self.device),
            dtype=_dtype_name(self.dtypes["model"]),
            state_dtype=_dtype_name(self.dtypes["state"]),
            vocab_size=decoder.vocab_size,
            max_model_len=limits.max_model_len,
            max_num_seqs=limits.max_num_seqs,
            max_num_batched_tokens=limits.max_num_batched_tokens,
            weight_bytes=self.weight_bytes,
            block_parameters=sum(
                prod(w.shape) for block in decoder.blocks for w in weights_of(block)
            ),
            head_parameters=prod(decoder.head.shape),
            state_bytes=state_elements * self.dtypes["state"].itemsize,
            kv_bytes_per_token=kv_elements * self.dtypes["model"].itemsize,
            attention_width=sum(config.heads * config.head_size for config in attention),
            max_encoder_inputs=limits.max_encoder_inputs,
        )

    def _report(self, requested: Limits, limits: Limits) -> None:
        facts, layout, length = self.facts, self.layout, limits.max_model_len
        dtypes = facts.dtype + (f", {facts.state_dtype} state" if layout.state_pages else "")
        kernels = f"{self.kernels_name} kernels" + (", CUDA graphs" if self._uses_graphs else "")
        if self.config.attention_backend != "auto":
            kernels += f", {self.config.attention_backend} attention"
        logger.info(f"{facts.architecture} on {facts.device} ({facts.device_name})")
        logger.info(f"Running in {dtypes}, with {kernels}")

        arena = readable(self.pages * layout.page_bytes)
        lazily = ", taken as it is used" if self.device.type == "cpu" else ""
        logger.info(f"Memory: weights {readable(self.weight_bytes)}, arena {arena}{lazily}")

        if length != requested.max_model_len:
            logger.warning(
                f"max_model_len is cut from the config's {requested.max_model_len:,} "
                f"to the {length:,} tokens that fit"
            )
        else:
            origin = "as asked" if self.config.max_model_len else "from the config"
            logger.info(f"max_model_len: {length:,}, {origin}" if length else "No length limit")

        if (inputs := limits.max_encoder_inputs) < requested.max_encoder_inputs:
            logger.warning(
                f"Images in a request are cut from {requested.max_encoder_inputs} "
                f"to the {inputs} that fit"
            )

        fitting = f"{self.pages // layout.sequence_pages(length or 0):,} sequences"
        size = f"of {length:,} tokens" if layout.page_tokens else "of any length"
        fewer = limits.max_num_seqs < requested.max_num_seqs
        cut = f" (max_num_seqs is cut from {requested.max_num_seqs:,})" if fewer else ""
        logger.info(f"{fitting} {size} fit; up to {limits.max_num_seqs:,} run at once{cut}")


def _dtype_name(dtype: torch.dtype) -> str:
    return str(dtype).removeprefix("torch.")
