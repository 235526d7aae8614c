"""The adapters that a request may name as its model."""

import asyncio
from itertools import count
from typing import NamedTuple

from stateline.config import checks
from stateline.entrypoints.server import request_limits as limits
from stateline.entrypoints.server.http_errors import FieldError, HTTPError
from stateline.entrypoints.server.server_args import ServerArgs
from stateline.frontend.adapters.adapter_cache import AdapterCache
from stateline.inputs import LoRARequest
from stateline.protocol.adapters import Adapter


class ServedAdapter(NamedTuple):
    request: LoRARequest
    adapter: Adapter


class ServedAdapters:
    """Each is read when it is loaded, and stays in memory until it is unloaded or replaced."""

    def __init__(self, reader: AdapterCache, args: ServerArgs) -> None:
        self._reader, self._model_names, self._ids = reader, args.served_model_name, count(1)
        self._changing = asyncio.Lock()  # so that loads take effect in their order
        self.by_name: dict[str, ServedAdapter] = {}
        for module in args.lora_modules:
            request = self._request(module["name"], module["path"], module.get("base_model_name"))
            self.by_name[request.lora_name] = ServedAdapter(request, reader.read(request))

    async def load(self, name: str, path: str, *, replaces: bool) -> None:
        """If this fails, an adapter of the same name stays. Open requests keep their own."""
        async with self._changing:
            if name in self.by_name and not replaces:
                message = (
                    f"The adapter {name!r} is loaded already. To replace it, set load_inplace."
                )
                raise FieldError("lora_name", message)
            total = len({*self.by_name, name})
            checks.integer("The number of adapters", total, high=limits.ADAPTERS)
            request = self._request(name, path)
            adapter = await asyncio.to_thread(self._reader.read, request)
            self.by_name[name] = ServedAdapter(request, adapter)

    async def unload(self, name: str) -> None:
        async with self._changing:
            if not self.by_name.pop(name, None):
                raise HTTPError(404, f"No adapter is named {name!r}.", "model_not_found")

    def _request(self, name: str, path: str, base_model_name: str | None = None) -> LoRARequest:
        if name in self._model_names:
            raise FieldError("lora_name", f"{name!r} is the base model's name. Choose another.")
        parent = base_model_name if base_model_name in self._model_names else self._model_names[0]
        return LoRARequest(name, next(self._ids), path, parent)
