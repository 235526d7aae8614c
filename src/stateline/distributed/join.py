"""Makes a rank's process groups. It leaves torch's global default group alone."""

import os
import socket
from datetime import timedelta

import torch
import torch.distributed as dist
from torch.distributed import ProcessGroup

from stateline.distributed.group import Group, Ranks
from stateline.errors import InvalidArgumentError

# How long a rank waits for another. It is long because they load at different speeds. While they
# join, and once they run, the engine notices a hang far sooner.
PATIENCE = timedelta(hours=1)


def join(
    store: dist.Store | str, host: str, rank: int, tensor: int, stages: int, *, nccl: bool
) -> Ranks:
    """Make this rank's groups. Every rank calls this at once, and then `warm_up_collectives`.

    `store` may be a file's URL. `host` is the rank's own address, the only one that gloo binds
    unless GLOO_SOCKET_IFNAME is set.
    """
    if isinstance(store, str):
        store = dist.FileStore(store.removeprefix("file://"))
        store.set_timeout(PATIENCE)
    stage, tp_rank = divmod(rank, tensor)
    return Ranks(
        tensor=_group(dist.PrefixStore(f"stage{stage}", store), host, tp_rank, tensor, nccl),
        pipeline=_group(dist.PrefixStore(f"tp{tp_rank}", store), host, stage, stages, nccl),
    )


def warm_up_collectives(ranks: Ranks, device: str) -> None:
    """Run the first collectives, and the first send from each stage to the next.

    NCCL connects and takes its buffers on first use, which must come before sizing and graphs.
    """
    probe, stage = torch.zeros(1, device=device), ranks.pipeline
    ranks.tensor.all_reduce(probe)
    stage.all_reduce(probe)
    if not stage.is_first:
        stage.recv([probe], stage.rank - 1)
    if not stage.is_last:
        stage.send([probe], stage.rank + 1)
        stage.flush()
    probe.item()  # waits for the device


def _group(store: dist.Store, host: str, rank: int, size: int, nccl: bool) -> Group:
    """Tensors on the host always go over gloo, and those on a GPU over NCCL if `nccl`."""
    if size == 1:
        return Group()
    kinds = ProcessGroup.BackendType
    processes = ProcessGroup(store, rank, size)
    processes._set_default_backend(kinds.NCCL if nccl else kinds.GLOO)
    gloo_options = dist.ProcessGroupGloo._Options()  # type: ignore[attr-defined]
    gloo_options._devices = _gloo_devices(host)
    gloo_options._timeout = PATIENCE
    gloo = dist.ProcessGroupGloo(dist.PrefixStore("gloo", store), rank, size, gloo_options)
    processes._register_backend(torch.device("cpu"), kinds.GLOO, gloo)
    if not nccl:
        processes._register_backend(torch.device("cuda"), kinds.GLOO, gloo)
        return Group(rank, size, processes)
    options = dist.ProcessGroupNCCL.Options()
    options._timeout = PATIENCE
    backend = dist.ProcessGroupNCCL(dist.PrefixStore("nccl", store), rank, size, options)
    processes._register_backend(torch.device("cuda"), kinds.NCCL, backend)
    return Group(rank, size, processes)


def _gloo_devices(host: str) -> "list[dist.ProcessGroupGloo.Device]":
    create = dist.ProcessGroupGloo.create_device
    if not (names := os.environ.get("GLOO_SOCKET_IFNAME")):
        return [create(hostname=host)]
    try:
        return [create(interface=name) for name in names.split(",")]
    except RuntimeError:
        present = ", ".join(name for _, name in socket.if_nameindex())
        raise InvalidArgumentError(
            f"GLOO_SOCKET_IFNAME={names} names an interface that has no address on "
            f"{socket.gethostname()}. Unset it, or choose from {present}."
        ) from None
