"""Turns a `LoRARequest` into an adapter, and keeps the latest ones in host memory."""

import threading
from collections import OrderedDict
from collections.abc import Iterable
from pathlib import Path
from typing import NamedTuple
from weakref import WeakValueDictionary

from stateline.config import checks
from stateline.config.engine import EngineConfig
from stateline.errors import InvalidArgumentError, StatelineError
from stateline.frontend.adapters.peft_folder import ADAPTER_WEIGHTS, find_adapter, read_adapter
from stateline.frontend.request_state import RequestState
from stateline.inputs import LoRARequest
from stateline.loading.diagnosis import ADAPTER_CONFIG
from stateline.protocol.adapters import Adapter, LoRATargets


class _CachedAdapter(NamedTuple):
    adapter: Adapter
    folder: Path
    stamp: object  # of the files, from just before they were read


class AdapterCache:
    """Reads an adapter at its first use, and again when its files change. Any thread may call it.

    A request holds its adapter until it ends, whatever happens to this cache or to the files.
    """

    def __init__(self, config: EngineConfig, targets: LoRATargets | None) -> None:
        self._targets, self._download_dir = targets, config.download_dir
        self._capacity = config.lora.cached if config.lora else 0
        self._cached: OrderedDict[str, _CachedAdapter] = OrderedDict()  # by path, latest last
        self._paths: dict[int, str] = {}  # by `lora_int_id`, of the cached adapters
        self._in_use = WeakValueDictionary[bytes, Adapter]()  # so that one content has one copy
        self._lock = threading.Lock()
        self._reading = threading.Lock()  # so that requests that arrive together read it once

    def assign(self, requests: list[RequestState], lora_request: object) -> None:
        """Give the requests their adapters, from none, one `LoRARequest`, or one for each."""
        listed = [lora_request] * len(requests)
        if isinstance(lora_request, Iterable) and not isinstance(lora_request, str):
            listed = list(lora_request)
        if len(listed) != len(requests):
            raise InvalidArgumentError(
                f"There are {len(requests)} prompts and {len(listed)} in lora_request. Pass one, "
                "or one for each."
            )
        adapters: dict[str, Adapter] = {}
        for request, named in zip(requests, listed, strict=True):
            if isinstance(named, LoRARequest):
                if named.lora_path not in adapters:
                    adapters[named.lora_path] = self.add(named)
                request.use_adapter(named, adapters[named.lora_path])
            elif named is not None:
                raise checks.invalid("lora_request", "a LoRARequest or None", named)

    def add(self, named: LoRARequest) -> Adapter:
        """Return an adapter, and keep it as the latest. It is read unless it is here, unchanged."""
        if not isinstance(named, LoRARequest):
            raise checks.invalid("lora_request", "a LoRARequest", named)
        path = Path(named.lora_path).absolute().as_posix()
        if not named.load_inplace and (cached := self._if_unchanged(path)):
            return self._keep(named.lora_int_id, path, cached)
        with self._reading:
            cached = None if named.load_inplace else self._if_unchanged(path)
            return self._keep(named.lora_int_id, path, cached or self._read(named))

    def remove(self, lora_id: int) -> bool:
        """Forget an id, and its adapter if no other id names it. Return whether it was known."""
        with self._lock:
            path = self._paths.pop(lora_id, None)
            if path and path not in self._paths.values():
                del self._cached[path]
        return path is not None

    def ids(self) -> set[int]:
        with self._lock:
            return set(self._paths)

    def read(self, named: LoRARequest) -> Adapter:
        """Read an adapter afresh, for a caller that keeps it."""
        with self._reading:
            return self._read(named).adapter

    def _if_unchanged(self, path: str) -> _CachedAdapter | None:
        """An adapter whose files have gone is still served, as in vLLM."""
        cached = self._cached.get(path)
        return cached if cached and _stamp(cached.folder) in (cached.stamp, None) else None

    def _keep(self, lora_id: int, path: str, cached: _CachedAdapter) -> Adapter:
        with self._lock:
            self._cached[path], self._paths[lora_id] = cached, path
            self._cached.move_to_end(path)
            if len(self._cached) > self._capacity:
                oldest, _ = self._cached.popitem(last=False)
                self._paths = {id_: its for id_, its in self._paths.items() if its != oldest}
        return cached.adapter

    def _read(self, named: LoRARequest) -> _CachedAdapter:
        try:
            if not self._targets:
                raise InvalidArgumentError("Start the engine with enable_lora (--enable-lora).")
            folder = find_adapter(named.lora_path, self._download_dir)
            stamp, adapter = _stamp(folder), read_adapter(folder, self._targets)
            return _CachedAdapter(self._in_use.setdefault(adapter.digest, adapter), folder, stamp)
        except (StatelineError, OSError) as error:
            raise InvalidArgumentError(
                f"The adapter {named.lora_name[:200]!r} can't be used. {error}"
            ) from error


def _stamp(folder: Path) -> object:
    """Return something that changes when the adapter's files do, or None if one is missing."""
    try:
        files = [(folder / name).stat() for name in (ADAPTER_CONFIG, ADAPTER_WEIGHTS)]
    except OSError:
        return None
    return [(it.st_ino, it.st_size, it.st_mtime_ns, it.st_ctime_ns) for it in files]
