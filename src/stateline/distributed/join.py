"""Makes a rank's process groups. It leaves torch's global default group alone."""

import socket
from datetime import timedelta
from urllib.parse import urlsplit

import torch
import torch.distributed as dist
from torch.distributed import ProcessGroup

from stateline.distributed.group import Group, Ranks

# How long a rank waits for another. It is long because they load at different speeds; once they
# run, the engine notices a hang far sooner.
_PATIENCE = timedelta(hours=1)


def join(store_url: str, host: str, rank: int, tensor: int, stages: int, *, nccl: bool) -> Ranks:
    """Every rank calls this at once. `host` is its own address, the only one that gloo binds."""
    store = _open_store(store_url, serves=rank == 0)
    stage, place = divmod(rank, tensor)
    return Ranks(
        tensor=_group(dist.PrefixStore(f"stage{stage}", store), host, place, tensor, nccl),
        pipeline=_group(dist.PrefixStore(f"place{place}", store), host, stage, stages, nccl),
    )


def _open_store(url: str, *, serves: bool) -> dist.Store:
    if url.startswith("file://"):
        store = dist.FileStore(url.removeprefix("file://"))
        store.set_timeout(_PATIENCE)
        return store
    parts = urlsplit(url)
    assert parts.hostname and parts.port
    address = parts.hostname, parts.port
    # The store's own socket would listen on every interface.
    listener = socket.create_server(address).detach() if serves else None
    return dist.TCPStore(*address, is_master=serves, timeout=_PATIENCE, master_listen_fd=listener)


def _group(store: dist.Store, host: str, rank: int, size: int, nccl: bool) -> Group:
    """Tensors on the host always go over gloo, and those on a GPU over NCCL if `nccl`."""
    if size == 1:
        return Group()
    kinds = ProcessGroup.BackendType
    processes = ProcessGroup(store, rank, size)
    processes._set_default_backend(kinds.NCCL if nccl else kinds.GLOO)
    gloo = _gloo(dist.PrefixStore("gloo", store), host, rank, size)
    processes._register_backend(torch.device("cpu"), kinds.GLOO, gloo)
    if not nccl:
        processes._register_backend(torch.device("cuda"), kinds.GLOO, gloo)
        return Group(rank, size, processes)
    options = dist.ProcessGroupNCCL.Options()
    options._timeout = _PATIENCE
    backend = dist.ProcessGroupNCCL(dist.PrefixStore("nccl", store), rank, size, options)
    processes._register_backend(torch.device("cuda"), kinds.NCCL, backend)
    # NCCL connects and takes its buffers on first use, which must come before sizing and graphs.
    processes.allreduce([torch.zeros(1, device="cuda")]).wait()
    torch.cuda.synchronize()
    return Group(rank, size, processes)


def _gloo(store: dist.Store, host: str, rank: int, size: int) -> "dist.ProcessGroupGloo":
    gloo = dist.ProcessGroupGloo
    options = gloo._Options()  # type: ignore[attr-defined]
    options._devices = [gloo.create_device(hostname=host)]
    options._timeout = _PATIENCE
    return gloo(store, rank, size, options)
