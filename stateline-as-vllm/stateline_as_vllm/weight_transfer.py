"""vLLM's classes with which a trainer sends weights to an `LLM` in its own process.

TRL also imports those that send to a server. They can be imported, and raise if they are used.
"""

from abc import ABC, abstractmethod
from collections.abc import Iterator
from dataclasses import dataclass
from typing import NamedTuple, NoReturn, Self

import torch

from stateline import LLM, UnsupportedArgumentError


class ParamMeta(NamedTuple):
    name: str
    dtype: torch.dtype
    shape: tuple[int, ...]


class WeightSource(ABC):
    @abstractmethod
    def iter_full(self) -> Iterator[tuple[str, torch.Tensor]]:
        """Yield each of the trainer's weights, whole."""


@dataclass
class LLMWeightSyncClient:
    llm: LLM


@dataclass
class InprocTrainerInitInfo:
    rank: int


@dataclass
class InprocTrainerWeightTransferEngine:
    """Each of the trainer's processes sends every weight to its own `LLM`."""

    client: LLMWeightSyncClient
    source: WeightSource

    @classmethod
    def trainer_init(
        cls, init_info: InprocTrainerInitInfo, *, client: LLMWeightSyncClient, source: WeightSource
    ) -> Self:
        return cls(client, source)

    def send_weights(self) -> None:
        self.client.llm.collective_rpc("reload_weights", args=[self.source.iter_full()])


class _SendsToAServer:
    def __init__(self, *args: object, **kwargs: object) -> None:
        self.trainer_init()

    @staticmethod
    def trainer_init(*args: object, **kwargs: object) -> NoReturn:
        raise UnsupportedArgumentError(
            "Stateline, which stands in for vLLM here, can't be sent weights by vLLM's NCCL "
            "sender. Run it in the trainer's process: in TRL, set vllm_mode='colocate'."
        )


HTTPVLLMWeightSyncClient = NCCLTrainerInitInfo = NCCLTrainerWeightTransferEngine = _SendsToAServer
get_ip = get_open_port = packed_nccl_broadcast_producer = trainer_init = (
    _SendsToAServer.trainer_init
)
