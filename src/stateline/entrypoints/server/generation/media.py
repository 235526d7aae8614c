"""Loads the images that a chat names by URL, from the places that the operator has allowed."""

import asyncio
import reprlib
from pathlib import Path

import aiohttp
from yarl import URL

from stateline.entrypoints.server import request_limits as limits
from stateline.entrypoints.server.json_input import JsonObject
from stateline.errors import InvalidArgumentError

_REDIRECT_STATUSES = (301, 302, 303, 307, 308)


class MediaConnector:
    """Fetches images from the allowed hosts, and reads them from the allowed folder."""

    def __init__(self, hosts: list[str], folder: str | None, max_images: int) -> None:
        self._hosts = {host.lower() for host in hosts}
        self._folder = Path(folder).resolve() if folder else None
        self._max_images = max_images

    async def load_into(self, messages: list[JsonObject]) -> None:
        """Put each image's bytes in place of its URL. Data URLs are left to the frontend."""
        linked = [
            (part, url)
            for message in messages
            if isinstance(message.get("content"), list)
            for part in message["content"]
            if (url := _link(part))
        ]
        if len(linked) > self._max_images:
            raise InvalidArgumentError(
                f"The chat links to {len(linked)} image(s), and the limit is {self._max_images}."
            )
        try:
            async with asyncio.timeout(limits.FETCH_SECONDS):
                for part, url in linked:
                    part.update(type="image_pil", image_pil=await self._load(url))
        except TimeoutError:
            raise InvalidArgumentError(
                f"The images took over {limits.FETCH_SECONDS} s to load. Send them as data URLs."
            ) from None

    async def _load(self, given: str) -> bytes:
        try:
            url = URL(given)
            if url.scheme == "file" and url.host in (None, "localhost"):
                return await asyncio.to_thread(self._read, Path(url.path))
            return await self._fetch(url)
        except (ValueError, OSError, RuntimeError, aiohttp.ClientError) as error:
            raise InvalidArgumentError(
                f"The image at {reprlib.repr(given)} can't be loaded: {error}"
            ) from None

    def _read(self, path: Path) -> bytes:
        path = path.resolve()  # through every link
        if self._folder is None or not path.is_relative_to(self._folder):
            raise ValueError("it is outside the server's --allowed-local-media-path.")
        if not path.is_file():
            raise ValueError("it isn't a file.")
        with path.open("rb") as file:
            data = file.read(limits.IMAGE_BYTES + 1)
        _check_size(len(data))
        return data

    async def _fetch(self, url: URL) -> bytes:
        # Uncompressed, so that the limit counts the bytes that are really kept.
        headers = {"Accept-Encoding": "identity"}
        async with aiohttp.ClientSession(headers=headers, auto_decompress=False) as session:
            for _ in range(limits.REDIRECTS + 1):
                if url.scheme not in ("http", "https") or url.host not in self._hosts:
                    raise ValueError("it leads outside the server's --allowed-media-domains.")
                async with session.get(url, allow_redirects=False) as response:
                    if response.status not in _REDIRECT_STATUSES:
                        return await _download(response)
                    url = url.join(URL(response.headers.get("Location", "")))
        raise ValueError(f"it is redirected more than {limits.REDIRECTS} times.")


def _link(part: object) -> str | None:
    match part:
        case {"type": "image_url", "image_url": {"url": str(url)} | str(url)}:
            return None if url[:5].lower() == "data:" else url
    return None


async def _download(response: aiohttp.ClientResponse) -> bytes:
    if response.status != 200:
        raise ValueError(f"its host answered with status {response.status}.")
    _check_size(response.content_length or 0)
    data = bytearray()
    async for piece in response.content.iter_any():
        data += piece
        _check_size(len(data))
    return bytes(data)


def _check_size(size: int) -> None:
    if size > limits.IMAGE_BYTES:
        raise ValueError(f"it is over the limit of {limits.IMAGE_BYTES >> 20} MiB.")
