"""Downloads from the Hugging Face hub into its cache, which also serves when offline."""

from collections.abc import Iterator
from contextlib import contextmanager, suppress
from dataclasses import dataclass
from functools import partial
from pathlib import Path
from typing import Any

from huggingface_hub import (
    errors,
    hf_hub_download,
    list_repo_files,
    snapshot_download,
    try_to_load_from_cache,
)
from huggingface_hub.utils.tqdm import tqdm

from stateline.errors import ModelLoadError

SMALL_FILES = [
    "config.json",
    "adapter_config.json",
    "hf_quant_config.json",
    "generation_config.json",
    "model.safetensors.index.json",
    "pytorch_model.bin.index.json",
    "preprocessor_config.json",
    "processor_config.json",
    "tokenizer*",
    "special_tokens_map.json",
    "added_tokens.json",
    "vocab.*",
    "merges.txt",
    "spiece.model",
    "tiktoken.model",
    "sentencepiece*.model",
    "chat_template.*",
    "additional_chat_templates/*",
]


@dataclass(frozen=True)
class HubSnapshot:
    """One commit of a hub repository, and the folder where its small files land."""

    name: str
    folder: Path
    cache_dir: str | None

    @classmethod
    def with_small_files(
        cls, name: str, revision: str | None, cache_dir: str | None
    ) -> "HubSnapshot":
        download = partial(
            snapshot_download, name, revision=revision, cache_dir=cache_dir, tqdm_class=_NoBar
        )
        with _explained(name, revision):
            try:
                folder = download(allow_patterns=SMALL_FILES)
            except errors.LocalEntryNotFoundError as error:
                # Offline, take what is cached. Whoever needs a file checks for it with `lacks`.
                try:
                    folder = download(allow_patterns=[], local_files_only=True)
                except errors.LocalEntryNotFoundError:
                    raise error from error.__cause__
        return cls(name, Path(folder), cache_dir)

    @property
    def commit(self) -> str:
        """The commit that every download names, so that weights and config stay together."""
        return self.folder.name

    def cached(self, filename: str) -> Path | None:
        """Look a file up in this process's cache, which on a rank may not be that of `folder`."""
        path = try_to_load_from_cache(self.name, filename, self.cache_dir, self.commit)
        return Path(path) if isinstance(path, str) else None

    def lacks(self, pattern: str) -> bool:
        """Whether the repository is known to have such a file that `folder` doesn't."""
        try:
            snapshot_download(
                self.name,
                revision=self.commit,
                cache_dir=self.folder.parents[2],
                allow_patterns=[pattern],
                local_files_only=True,
            )
        except errors.LocalEntryNotFoundError:
            return self.folder.is_dir()
        return False

    def fetch(self, filename: str) -> Path | None:
        """Download one file, with a progress bar. Return None if the repository doesn't have it."""
        with _explained(self.name, self.commit):
            try:
                return Path(
                    hf_hub_download(
                        self.name, filename, revision=self.commit, cache_dir=self.cache_dir
                    )
                )
            except errors.RemoteEntryNotFoundError:
                return None
            except errors.LocalEntryNotFoundError as error:
                # A mirror's 404 lacks the hub's error header, and is reported as a cache miss.
                cause = error.__cause__
                if isinstance(cause, errors.HfHubHTTPError) and cause.response.status_code == 404:
                    return None
                # Had the repository such a small file, it would be cached or known to be missing.
                if filename in SMALL_FILES and not self.lacks(filename):
                    return None
                raise

    def filenames(self) -> list[str]:
        """List the repository, to explain a failure. Empty if the hub can't be reached."""
        with suppress(ModelLoadError), _explained(self.name, self.commit):
            return list_repo_files(self.name, revision=self.commit)
        return []


class _NoBar(tqdm):
    """A hidden progress bar: `snapshot_download` draws one even if every file is cached."""

    def __init__(self, *args: Any, **kwargs: Any) -> None:
        super().__init__(*args, **{**kwargs, "disable": True})


@contextmanager
def _explained(name: str, revision: str | None) -> Iterator[None]:
    try:
        yield
    except errors.HFValidationError as error:
        raise ModelLoadError(
            f"{name!r} is neither a folder nor a hub name. Check the path, or give a name such "
            "as 'HuggingFaceTB/SmolLM2-135M-Instruct'."
        ) from error
    except errors.GatedRepoError as error:
        raise ModelLoadError(
            f"{name} is gated. Ask for access on its hub page, then run `hf auth login` or set "
            "HF_TOKEN."
        ) from error
    except errors.RevisionNotFoundError as error:
        raise ModelLoadError(
            f"{name} has no revision {revision!r}. Give one of its branches, tags or commits."
        ) from error
    except errors.RepositoryNotFoundError as error:
        raise ModelLoadError(
            f"{name!r} is neither a folder nor a model on the hub. Check the spelling; for a "
            "private model, run `hf auth login` or set HF_TOKEN."
        ) from error
    except errors.LocalEntryNotFoundError as error:
        raise ModelLoadError(
            f"{name!r} is not a folder, isn't fully cached, and couldn't be fetched from the hub "
            f"({first_line(error.__cause__ or error)}). Check the name, the revision, the "
            "connection and HF_HUB_OFFLINE, or give a local folder."
        ) from error
    except Exception as error:  # The hub's HTTP client and its errors change between releases.
        raise ModelLoadError(
            f"Downloading {name} failed ({first_line(error)}). Check the connection, and that "
            "the cache (download_dir or HF_HOME) is writable and has room, then try again."
        ) from error


def first_line(error: BaseException) -> str:
    """Return another library's complaint, to be quoted within one of our own sentences."""
    return str(error).strip().partition("\n")[0].rstrip(".") or type(error).__name__
