"""Records what an answer depends on, so that a rerun can tell whether it still holds.

Fingerprints are stored in users' files. A change to how one is computed makes every stored answer
stale, so it needs a new format version.
"""

import hashlib
import json
from concurrent.futures import ThreadPoolExecutor
from contextlib import suppress
from pathlib import Path

from yarl import URL

from stateline.config.arguments import Settings
from stateline.console import progress
from stateline.entrypoints.server.json_input import JsonObject
from stateline.entrypoints.server.server_args import ServerArgs
from stateline.errors import ModelLoadError
from stateline.frontend.adapters.peft_folder import ADAPTER_WEIGHTS, find_adapter
from stateline.loading.diagnosis import ADAPTER_CONFIG
from stateline.loading.files import ModelFiles

_CHAT = "/v1/chat/completions"
_DIGEST_LENGTH = 32  # hexadecimal digits of SHA-256
_TOKENIZER_FILES = (
    "added_tokens.json",
    "additional_chat_templates/*.jinja",
    "chat_template.jinja",
    "chat_template.json",
    "merges.txt",
    "sentencepiece*.model",
    "special_tokens_map.json",
    "spiece.model",
    "tokenizer.json",
    "tokenizer.model*",
    "tokenizer_config.json",
    "vocab.json",
    "vocab.txt",
)
_CONFIG_FILES = (
    "config.json",
    "generation_config.json",
    "preprocessor_config.json",
    "processor_config.json",
)


class Fingerprinter:
    """Makes and compares the fingerprints of one run. Creating it reads a local model's weights.

    A fingerprint has the request, the model, and each flag that is set and bears on that request.
    So a flag that is added to mend the failed rows leaves the other rows' answers alone.
    """

    def __init__(self, settings: Settings, args: ServerArgs) -> None:
        config, self._args = settings.engine, args
        self._max_model_len, mode = config.max_model_len, config.logprobs_mode
        self._for_all = {
            "model": _model_digest(settings),
            "tokenizer": _tokenizer_digest(settings),
            "skip_tokenizer_init": settings.skip_tokenizer_init or None,
            "load_format": "dummy" if config.load_format == "dummy" else None,
            "hf_overrides": _digest(config.hf_overrides) if config.hf_overrides else None,
            "dtype": config.dtype,
            "mamba_ssm_cache_dtype": config.mamba_ssm_cache_dtype,
            "kv_cache_dtype": None if config.kv_cache_dtype == "auto" else config.kv_cache_dtype,
            "quantization": config.quantization,
            "seed": config.seed,
            "batch_invariant": config.batch_invariant or None,
            "logprobs_mode": None if mode == "raw_logprobs" else mode,
            "generation_config": _generation_config_digest(settings),
        }
        self._adapters = {
            module["name"]: _adapter_digest(module["path"], config.download_dir)
            for module in args.lora_modules
        }
        variables, areas = args.default_chat_template_kwargs, config.mm_processor_kwargs
        self._for_chats = {
            "chat_template": args.chat_template and _digest(args.chat_template),
            "default_chat_template_kwargs": _digest(variables) if variables else None,
            "mm_processor_kwargs": _digest(areas) if areas else None,
            "reasoning_parser": args.reasoning_parser,
        }

    def of_request(self, request: JsonObject) -> JsonObject:
        """Return the fingerprint. Call this first, since serving changes the messages in place."""
        body, url = request.get("body"), request.get("url")
        parts = dict(self._for_all)
        if isinstance(body, dict):
            parts["lora_modules"] = self._adapters.get(str(body.get("model")))
            # A null is a field left out, and `model` is only a name for what is digested above.
            body = {key: it for key, it in body.items() if it is not None and key != "model"}
            if url == _CHAT:
                parts |= self._for_chats
                if body.get("tools"):
                    parts["tool_call_parser"] = self._args.tool_call_parser
        digest = _digest([request.get("method", "POST"), url, body, self._local_images(body)])
        return {"request": digest} | {
            name: value for name, value in parts.items() if value not in (None, "auto")
        }

    def of_context(self, request: JsonObject, response: JsonObject) -> JsonObject:
        """Return the part for `max_model_len`, which counts only if it may have cut the text."""
        body = request["body"]
        has_limit = request["url"] != _CHAT or any(
            body.get(name) is not None for name in ("max_tokens", "max_completion_tokens")
        )
        ran_out = any(choice["finish_reason"] == "length" for choice in response["choices"])
        if body.get("truncate_prompt_tokens") == -1 or (ran_out and not has_limit):
            return {"max_model_len": self._max_model_len}
        return {}

    def changes(self, request: JsonObject, row: JsonObject) -> list[str]:
        """Name the parts that have changed since `row` answered this `custom_id`."""
        if not isinstance(stored := row.get("fingerprint"), dict):
            return []  # version 1 has none
        current = self.of_request(request)
        if "max_model_len" in stored:
            current["max_model_len"] = self._max_model_len
        changed = [name for name in current | stored if stored.get(name) != current.get(name)]
        if changed:
            return changed
        # A request that now names some other model isn't one that this model has answered.
        names = [row["response"]["body"].get("model"), *self._args.served_model_name]
        return [] if (request["body"].get("model") or names[0]) in names else ["request"]

    def _local_images(self, body: object) -> list[str]:
        """Digest the files that a chat links to, since one may change under the same name."""
        folder = self._args.allowed_local_media_path
        messages = body.get("messages") if folder and isinstance(body, dict) else None
        digests = []
        for link in _file_links(messages):
            with suppress(OSError, ValueError, RuntimeError):  # serving it will say what is wrong
                path = Path(URL(link).path).resolve()
                if folder and path.is_relative_to(Path(folder).resolve()) and path.is_file():
                    digests.append(_file_digest(path))
        return digests


def _file_links(value: object) -> list[str]:
    match value:
        case {"image_url": {"url": str(link)} | str(link)}:
            return [link] if link[:5].lower() == "file:" else []
        case {"content": list(items)} | list(items):
            return [link for item in items for link in _file_links(item)]
    return []


def _model_digest(settings: Settings) -> str:
    """Return a hub model's commit, or else a digest of the files that are loaded."""
    config = settings.engine
    files = ModelFiles.open(config.model, config.revision, config.download_dir)
    if files.snapshot:
        return files.folder.name
    _ = files.config  # a folder that holds no model is refused for that, and not for its weights
    weights = [] if config.load_format == "dummy" else files.weight_files(config.load_format)
    return _folder_digest(files.folder, _CONFIG_FILES + _TOKENIZER_FILES, weights)


def _adapter_digest(path: str, download_dir: str | None) -> str:
    return _folder_digest(find_adapter(path, download_dir), (ADAPTER_CONFIG, ADAPTER_WEIGHTS), [])


def _tokenizer_digest(settings: Settings) -> str | None:
    """Return a digest of the tokenizer's files, or None if it is the model's own."""
    config, revision = settings.engine, settings.tokenizer_revision
    if settings.tokenizer is None and revision is None:
        return None
    files = ModelFiles.open(settings.tokenizer or config.model, revision, config.download_dir)
    return _folder_digest(files.folder, _TOKENIZER_FILES, [])


def _generation_config_digest(settings: Settings) -> str | None:
    """Return a digest of what replaces the model's generation config, or None if nothing does."""
    source, overrides = settings.generation_config, settings.override_generation_config
    if source not in ("auto", "vllm"):
        source = _folder_digest(Path(source), ("generation_config.json",), [])
    return None if source == "auto" and not overrides else _digest([source, overrides])


def _folder_digest(folder: Path, patterns: tuple[str, ...], weights: list[Path]) -> str:
    paths = [path for pattern in patterns for path in folder.glob(pattern)] + weights
    digests = {}
    try:
        with (
            progress("Hashing the model's files", len(paths), enabled=bool(weights)) as advance,
            ThreadPoolExecutor() as pool,  # hashing releases the GIL
        ):
            for path, digest in zip(paths, pool.map(_file_digest, paths), strict=True):
                digests[path.relative_to(folder).as_posix()] = digest
                advance(1)
    except OSError as error:
        raise ModelLoadError(f"Can't read {error.filename}: {error.strerror}.") from None
    return _digest(digests)


def _file_digest(path: Path) -> str:
    with path.open("rb") as file:
        return hashlib.file_digest(file, "sha256").hexdigest()


def _digest(value: object) -> str:
    text = json.dumps(_canonical(value), separators=(",", ":"))
    return hashlib.sha256(text.encode()).hexdigest()[:_DIGEST_LENGTH]


def _canonical(value: object, key: str | None = None) -> object:
    """Spell equal JSON in one way: keys sorted, and 1.0 as 1.

    A schema's `properties` keep their order, because the model writes them in that order.
    """
    if isinstance(value, dict):
        names = value if key == "properties" else sorted(value)
        return {name: _canonical(value[name], name) for name in names}
    if isinstance(value, list):
        return [_canonical(item) for item in value]
    return int(value) if isinstance(value, float) and value.is_integer() else value
