"""Decides each weight's format and whether it is offloaded, and then loads it so."""

import socket
from collections import Counter
from zlib import crc32

import torch

from stateline.config.engine import EngineConfig
from stateline.console import logger
from stateline.distributed import Ranks
from stateline.errors import InvalidArgumentError, NotEnoughMemoryError
from stateline.kernels import Kernels
from stateline.layers.linear import Linear
from stateline.layers.matrix import ExpertMatrices, matrices_of
from stateline.layers.weight import weights_of
from stateline.loading.files import ModelFiles
from stateline.loading.loader import load_weights
from stateline.models import Model
from stateline.quantization.quant_config import HEAD_LAYER, LayerList, format_named, online_formats
from stateline.quantization.quant_method import UNQUANTIZED
from stateline.worker.offload import prefetch as offload
from stateline.worker.offload.host_link import HostLink
from stateline.worker.sleep.sleep_memory import SleepMemory
from stateline.worker.startup.device import free_bytes
from stateline.worker.startup.sizing import readable


def choose_format(model: Model, config: EngineConfig) -> None:
    """Apply the `quantization` argument, unless the checkpoint is quantized already.

    Call it before sharding, since pipeline stages are balanced by their bytes.
    """
    if model.quant_config or not config.quantization:
        return
    if not (method := format_named(config.quantization).online_method):
        raise InvalidArgumentError(
            f"quantization={config.quantization!r} needs a checkpoint that is stored in that "
            "format, but this one's config.json has no quantization_config. Use such a "
            "checkpoint, give the quantization_config in hf_overrides, or leave it out."
        )
    head = LayerList([HEAD_LAYER])
    model.set_methods(lambda names: UNQUANTIZED if head.matches(names) else method)


def choose_homes(model: Model, config: EngineConfig, dtype: torch.dtype) -> None:
    """Choose what to offload. Call it after sharding, since `cpu_offload_gb` is for each rank."""
    offload.choose_offloaded(model.decoder, dtype, _offload_wanted(config))


def require_host_memory(
    model: Model, config: EngineConfig, dtype: torch.dtype, host_tier: int, ranks: Ranks
) -> None:
    """Check that this machine holds its ranks' offloaded weights and `host_tier` bytes."""
    own = offload.offloaded_bytes(model.decoder, dtype) + host_tier
    free, machine = free_bytes(torch.device("cpu")), crc32(socket.gethostname().encode())
    by_rank = zip(ranks.gather(machine), ranks.gather(own), strict=True)
    needed = sum(size for its_machine, size in by_rank if its_machine == machine)
    if needed > free:
        causes = [
            name for name in ("cpu_offload_gb", "kv_offloading_size") if getattr(config, name)
        ]
        raise NotEnoughMemoryError(
            f"{' with '.join(causes)} puts {readable(needed)} on the host, which has only "
            f"{readable(free)} free. Lower it, or free some of the host's memory."
        )


def weight_bytes(model: Model, dtype: torch.dtype) -> int:
    """Count the bytes of the weights that stay on the device."""
    total = sum(weight.nbytes(dtype) for weight in weights_of(model.decoder))
    return total - offload.offloaded_bytes(model.decoder, dtype)


def place_weights(
    model: Model,
    files: ModelFiles,
    config: EngineConfig,
    device: torch.device,
    dtype: torch.dtype,
    kernels: Kernels,
    sleep_memory: SleepMemory | None = None,
    is_draft: bool = False,
) -> None:
    """Load the weights as `choose_format` and `choose_homes` decided, and start any offload."""
    link = HostLink(device) if config.cpu_offload_gb else None
    on_host = offload.offloaded_bytes(model.decoder, dtype)
    load_weights(model, files, config.load_format, device, dtype, config.kv_cache_dtype == "fp8")
    for layer in model.decoder.to(device).modules():
        if isinstance(layer, Linear):
            layer.weight.pack(kernels)
    for matrix in matrices_of(model.decoder):
        matrix.repack(kernels)
    _report_formats(model, kernels, device, dtype)
    if config.quantization in online_formats() and not is_draft:
        _report_unapplied(model, config.quantization)
    if sleep_memory:
        _let_sleep(model, sleep_memory, is_draft)
    if link and on_host:
        slots = link.on_device(*offload.staging_shape(model.decoder, dtype))
        if sleep_memory:
            sleep_memory.adopt([slots], "weights")
        offload.start_fetching(model.decoder, dtype, link, slots)
        _report_offload(model, config, dtype)


def _let_sleep(model: Model, sleep_memory: SleepMemory, is_draft: bool) -> None:
    """Level 2 discards only what a trainer will send again."""
    by_level: dict[int, list[torch.Tensor]] = {1: [], 2: []}
    for weight in weights_of(model.decoder):
        by_level[1 if model.is_trained(weight) and not is_draft else 2] += weight.held_tensors()
    for level, tensors in by_level.items():
        sleep_memory.adopt(tensors, "weights", survives=level)


def _offload_wanted(config: EngineConfig) -> int:
    return round(min(config.cpu_offload_gb, 2**30) * 2**30)


def _report_formats(
    model: Model, kernels: Kernels, device: torch.device, dtype: torch.dtype
) -> None:
    sizes: Counter[tuple[str, str]] = Counter()
    for matrix in filter(lambda matrix: matrix.quantized, matrices_of(model.decoder)):
        gemm = matrix.method.describe_gemm(kernels.name, device, dtype)
        sizes[matrix.method.name, gemm] += matrix.nbytes(dtype)
    for (name, gemm), size in sizes.items():
        logger.info(f"Matrices in {name}: {readable(size)}, {gemm}")
    stacks = [each for each in matrices_of(model.decoder) if isinstance(each, ExpertMatrices)]
    if mixed := [stack for stack in stacks if stack.dequantized]:
        logger.warning(
            f"{mixed[0].dequantized[0]} and others are dequantized, since their layers' experts "
            "have formats that no one GEMM reads. Those layers take "
            f"{readable(sum(stack.nbytes(dtype) for stack in mixed))}. To keep them small, "
            "quantize all of a layer's experts alike."
        )


def _report_unapplied(model: Model, quantization: str) -> None:
    """Warn a user who asked for quantizing at load time, and got the checkpoint's format."""
    if model.quant_config and model.quant_config.precision != quantization:
        logger.warning(
            f"quantization={quantization!r} has no effect: the checkpoint has a "
            "quantization_config, so its weights are used as they are stored."
        )


def _report_offload(model: Model, config: EngineConfig, dtype: torch.dtype) -> None:
    on_host = offload.offloaded_bytes(model.decoder, dtype)
    slots, size = offload.staging_shape(model.decoder, dtype)
    logger.info(
        f"Offloaded: {readable(on_host)}, fetched at every step through {readable(slots * size)} "
        "of the GPU's memory"
    )
    if on_host < 0.99 * _offload_wanted(config):
        logger.warning(f"cpu_offload_gb={config.cpu_offload_gb:g} is more than can be offloaded")
