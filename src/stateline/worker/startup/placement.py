"""Puts a model's weights where they are used, and in the form that they are used in."""

import torch

from stateline.config.engine import EngineConfig
from stateline.console import logger
from stateline.distributed import Ranks
from stateline.errors import NotEnoughMemoryError
from stateline.kernels import Kernels
from stateline.layers.linear import Linear
from stateline.layers.matrix import matrices_of
from stateline.layers.weight import weights_of
from stateline.loading.files import ModelFiles
from stateline.loading.loader import load_weights
from stateline.models import Model
from stateline.quantization.declaring import quantise_on_loading
from stateline.worker.offload import prefetch as offload
from stateline.worker.offload.host_link import open_link
from stateline.worker.startup.device import free_bytes
from stateline.worker.startup.sizing import readable


def choose_format(model: Model, config: EngineConfig) -> None:
    """This comes before a model is split, since stages are balanced by their bytes."""
    if config.quantization:
        quantise_on_loading(model)


def choose_homes(model: Model, config: EngineConfig, dtype: torch.dtype) -> None:
    """This comes after: each rank offloads `cpu_offload_gb` of its own part."""
    offload.choose_offloaded(model.decoder, dtype, _offload_wanted(config))


def require_host_memory(
    model: Model, config: EngineConfig, dtype: torch.dtype, ranks: Ranks
) -> None:
    """All ranks call this before any loads. Only Ray's may be on different machines."""
    own = offload.offloaded_bytes(model.decoder, dtype)
    free = free_bytes(torch.device("cpu"))
    needed = own if config.distributed_executor_backend == "ray" else sum(ranks.gather(own))
    if needed > free:
        raise NotEnoughMemoryError(
            f"cpu_offload_gb puts {readable(needed)} on the host, which has only "
            f"{readable(free)} free. Lower it, or free some of the host's memory."
        )


def weight_bytes(model: Model, dtype: torch.dtype) -> int:
    """Of those that stay on the device."""
    total = sum(weight.nbytes(dtype) for weight in weights_of(model.decoder))
    return total - offload.offloaded_bytes(model.decoder, dtype)


def place_weights(
    model: Model,
    files: ModelFiles,
    config: EngineConfig,
    device: torch.device,
    dtype: torch.dtype,
    kernels: Kernels,
) -> None:
    """The model comes with its format and homes chosen. A draft model is left as it is stored."""
    link = open_link(device) if config.cpu_offload_gb else None
    on_host = offload.offloaded_bytes(model.decoder, dtype)
    load_weights(model, files, config.load_format, device, dtype)
    for layer in model.decoder.to(device).modules():
        if isinstance(layer, Linear):
            layer.pack(kernels)
    _report_format(model, config, device, dtype)
    if link and on_host:
        offload.start_fetching(model.decoder, dtype, link)
        _report_offload(model, config, dtype)


def _offload_wanted(config: EngineConfig) -> int:
    return round(min(config.cpu_offload_gb, 2**30) * 2**30)


def _report_format(
    model: Model, config: EngineConfig, device: torch.device, dtype: torch.dtype
) -> None:
    if not (narrow := [matrix for matrix in matrices_of(model.decoder) if matrix.narrow]):
        return
    use = "with FP8 products"
    if device.type != "cuda" or torch.cuda.get_device_capability(device) < (8, 9):
        use = "widened for use, since this device has no FP8 products"
    elif config.kernels == "torch" or dtype == torch.float32 or not narrow[0].narrow_inputs:
        use = "widened for use"
    logger.info(f"Matrices in FP8: {readable(sum(m.nbytes(dtype) for m in narrow))}, {use}")


def _report_offload(model: Model, config: EngineConfig, dtype: torch.dtype) -> None:
    on_host = offload.offloaded_bytes(model.decoder, dtype)
    slots, size = offload.staging_shape(model.decoder, dtype)
    logger.info(
        f"Offloaded: {readable(on_host)}, fetched at every step through {readable(slots * size)} "
        "of the GPU's memory"
    )
    if on_host < 0.99 * _offload_wanted(config):
        logger.warning(f"cpu_offload_gb={config.cpu_offload_gb:g} is more than can be offloaded")
