"""Names the cause and the remedy when a model's files are not what they should be."""

import re
from collections.abc import Collection
from pathlib import Path

from stateline.errors import ModelLoadError

ADAPTER_CONFIG = "adapter_config.json"
MERGE_ADAPTER = (
    "Give the base model, and the adapter as a lora_request or in --lora-modules. Or merge the "
    "two with PEFT's merge_and_unload(), save the result, and give that folder."
)
_LFS_POINTER = b"version https://git-lfs"
_IN_HUB_CACHE = re.compile(r"(.*)/models--([^/]+)/snapshots/([^/]+)/(.+)")
# A file, or llama.cpp's name for one in a repository, such as owner/model:Q4_K_M.
_GGUF_NAME = re.compile(r".*\.gguf|[^:]+:((UD-)?I?Q\d\w*|B?F16)", re.IGNORECASE)


def how_to_replace(path: Path) -> str:
    """Return the remedy for a damaged file.

    A file in the hub's cache is a link to a blob, so deleting it would bring the same bytes back.
    """
    if not (cached := _IN_HUB_CACHE.fullmatch(path.as_posix())):
        return "Correct it, or download or copy it again."
    cache_dir, repository, commit, filename = cached.groups()
    return (
        f"Replace the cached copy: `hf download {repository.replace('--', '/')} {filename} "
        f"--revision {commit} --cache-dir {cache_dir} --force-download`."
    )


def read_bytes(path: Path, size: int = -1) -> bytes:
    """Read a file, or its first `size` bytes. Refuse the stubs that Git and caches leave."""
    try:
        with path.open("rb") as file:
            content = file.read(size)
    except OSError as error:
        if isinstance(error, FileNotFoundError) and path.is_symlink():
            raise ModelLoadError(
                f"{path} is a link to {path.readlink()}, which is missing. {how_to_replace(path)}"
            ) from error
        raise ModelLoadError(f"Can't read {path}: {error.strerror}.") from error
    if content.startswith(_LFS_POINTER):
        raise ModelLoadError(
            f"{path} is a Git LFS pointer, not the file itself. Run `git lfs pull` in its folder."
        )
    return content


def refuse_gguf(name: str, filenames: Collection[str]) -> None:
    if any(map(_GGUF_NAME.fullmatch, filenames)):
        raise ModelLoadError(
            f"{name} is in GGUF, llama.cpp's format, which Stateline doesn't read. Give the "
            "folder or the hub name of the safetensors model that it was converted from."
        )
