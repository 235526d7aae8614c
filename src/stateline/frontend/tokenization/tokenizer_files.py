"""Loads a tokenizer and its chat template from a model's files.

transformers takes seconds to import, so it is imported only inside these functions.
"""

import shutil
import tempfile
from pathlib import Path
from typing import Any

from stateline.config.arguments import Settings
from stateline.config.engine import EngineConfig
from stateline.errors import InvalidArgumentError, ModelLoadError
from stateline.frontend.tokenization.tiktoken_file import TIKTOKEN_FILE, read_tiktoken_file
from stateline.frontend.tokenization.tokenizer import Tokenizer
from stateline.loading.diagnosis import how_to_replace, read_bytes
from stateline.loading.files import ModelFiles, read_json, read_text
from stateline.loading.hub import first_line

_STATE_SPACES_TOKENIZER = "EleutherAI/gpt-neox-20b"
_VOCABULARY_FILES = ("tokenizer.json", "tokenizer.model", "tokenizer.model.v[0-9]*", "vocab.json")
_OTHER_FILES = ("vocab.txt", "merges.txt", "spiece.model", "sentencepiece*.model")
_SLOW_FILES = _VOCABULARY_FILES + _OTHER_FILES  # what is read where there is no tokenizer.json
_REMEDY = "Name another with tokenizer=, or pass skip_tokenizer_init=True and use token ids."


def load_tokenizer(settings: Settings, model: ModelFiles) -> Tokenizer:
    """Load the tokenizer that the user named, or else the model's own."""
    name, revision = settings.tokenizer, settings.tokenizer_revision
    if name is None and "ssm_cfg" in model.config and not _has_tokenizer(model):
        name = _STATE_SPACES_TOKENIZER  # native Mamba checkpoints were trained with it
    if name is None and revision is None:
        files = model
    else:
        files = ModelFiles.open(name or model.name, revision, settings.engine.download_dir)
        files.warn_of_unused_revision("tokenizer_revision", revision)

    if not _has_tokenizer(files):
        files.refuse_other_formats()
        raise ModelLoadError(f"{files.name} has no tokenizer files. {_REMEDY}")
    try:
        pretrained = _load_pretrained(files)
        pretrained.chat_template = _load_chat_template(files, pretrained.chat_template)
        return Tokenizer(pretrained)
    except Exception as error:  # tokenizers reports a damaged file as a bare Exception
        raise ModelLoadError(
            f"Can't load the tokenizer of {files.name}: {first_line(error)}. {_REMEDY}"
        ) from error


def check_draft_tokenizer(config: EngineConfig, target: Tokenizer) -> None:
    """Refuse a draft model whose tokens differ from its target's, if it has a tokenizer."""
    speculation = config.speculative_config
    if not (speculation and speculation.model):
        return
    files = ModelFiles.open(speculation.model, speculation.revision, config.download_dir)
    if not _has_tokenizer(files):
        return
    draft = load_tokenizer(Settings(config), files).backend
    # A fine-tuned model often renames the special tokens that its base had reserved.
    specials = draft.get_added_tokens_decoder().keys() & target.backend.get_added_tokens_decoder()
    for token_id in range(min(draft.get_vocab_size(), target.backend.get_vocab_size())):
        theirs, ours = draft.id_to_token(token_id), target.backend.id_to_token(token_id)
        if theirs != ours and token_id not in specials:
            raise InvalidArgumentError(
                f"In the draft model's tokenizer, id {token_id} is {theirs!r}, and in its target's "
                f"{ours!r}. Choose a draft with the same tokenizer, or the method 'ngram'."
            )


def has_jinja(template: str) -> bool:
    """Return whether a template has a tag. Without one, every chat would get the same prompt."""
    return "{{" in template or "{%" in template


def _has_tokenizer(files: ModelFiles) -> bool:
    return any(map(files.has, (*_VOCABULARY_FILES, TIKTOKEN_FILE)))


def _needed_files(files: ModelFiles) -> list[Path]:
    """List only the files that the tokenizer needs, since a redundant one may be damaged."""
    patterns = ["config.json", "tokenizer_config.json", "tokenizer.[0-9]*.json"]
    patterns += ["tokenizer.json"] if files.has("tokenizer.json") else _SLOW_FILES
    # Since tokenizer_config.json has listed the added tokens, these two only repeat it.
    configs = files.small_files("tokenizer_config.json")
    if not (configs and "added_tokens_decoder" in read_json(configs[0])):
        patterns += ["special_tokens_map.json", "added_tokens.json"]
    return sorted({path for pattern in patterns for path in files.small_files(pattern)})


def _load_pretrained(files: ModelFiles) -> Any:
    """Load from copies of the needed files, since transformers can't read a byte order mark."""
    from transformers import PreTrainedTokenizerFast

    if not any(map(files.has, _VOCABULARY_FILES)):
        return PreTrainedTokenizerFast(**read_tiktoken_file(files))
    paths = _needed_files(files)
    with tempfile.TemporaryDirectory() as temporary:
        copies = Path(temporary)
        for path in paths:
            is_text = path.suffix in (".json", ".txt")
            content = read_text(path).encode() if is_text else read_bytes(path)
            (copies / path.name).write_bytes(content)
        try:
            pretrained = _from_folder(copies, files)
        except Exception:
            for path in paths:  # Name the damaged file, which transformers doesn't.
                if path.suffix == ".json":
                    read_json(path)
            raise
    pretrained.name_or_path = str(files.folder)
    if vocab_file := getattr(pretrained, "vocab_file", None):  # `save_pretrained` copies it
        pretrained.vocab_file = str(files.folder / Path(vocab_file).name)
    return pretrained


def _from_folder(folder: Path, files: ModelFiles) -> Any:
    """Load a transformers tokenizer of the class that suits the files in `folder`."""
    from sentencepiece import SentencePieceProcessor
    from transformers import AutoTokenizer, LlamaTokenizer, PreTrainedTokenizerFast

    is_named = files.has("tokenizer.json") or files.has("tokenizer.model")
    if files.has("vocab.json") or (is_named and files.has("tokenizer_config.json")):
        return AutoTokenizer.from_pretrained(
            folder, config=_config(folder), trust_remote_code=False
        )
    # With no tokenizer_config.json, transformers would guess a class from the architecture.
    if files.has("tokenizer.json"):
        return PreTrainedTokenizerFast.from_pretrained(folder)
    # Mistral numbers its SentencePiece files (tokenizer.model.v3); transformers reads one name.
    file = max(folder.glob("tokenizer.model*"))
    # transformers doesn't read the file's add_dummy_prefix.
    adds_space = SentencePieceProcessor(str(file)).normalize("a") != "a"
    with tempfile.TemporaryDirectory() as renamed:
        shutil.copyfile(file, Path(renamed, "tokenizer.model"))
        return LlamaTokenizer.from_pretrained(
            renamed, add_bos_token=True, add_prefix_space=adds_space
        )


def _config(folder: Path) -> Any:
    """Return the config from which transformers picks a tokenizer class.

    It is empty for a model that transformers doesn't know, whose keys it would reject.
    """
    from transformers import CONFIG_MAPPING, AutoConfig, PreTrainedConfig

    path = folder / "config.json"
    known = path.is_file() and read_json(path).get("model_type") in CONFIG_MAPPING
    return (
        AutoConfig.from_pretrained(folder, trust_remote_code=False) if known else PreTrainedConfig()
    )


def _load_chat_template(files: ModelFiles, configured: Any) -> str | dict[str, str] | None:
    """Return the model's template, or its several by name, once each is known to compile.

    The newest format wins: .jinja files, then a processor's chat_template.json, and last what
    was `configured` in tokenizer_config.json.
    """
    paths = {path.stem: path for path in files.small_files("additional_chat_templates/*.jinja")}
    if default := files.small_files("chat_template.jinja"):
        paths["default"] = default[0]
    templates = {name: read_text(path) for name, path in paths.items()}
    if not default and (legacy := files.small_files("chat_template.json")):
        paths["default"] = legacy[0]
        templates["default"] = read_json(legacy[0]).get("chat_template", "")
    if configured and not templates:
        templates = configured if isinstance(configured, dict) else {"default": configured}

    for name, template in templates.items():
        if problem := _find_template_problem(template):
            path = paths.get(name, files.folder / "tokenizer_config.json")
            raise ModelLoadError(f"The chat template in {path} {problem}. {how_to_replace(path)}")
    return templates["default"] if templates.keys() == {"default"} else templates or None


def _find_template_problem(template: object) -> str | None:
    """Return what is wrong with a chat template, as a phrase such as "has no Jinja in it"."""
    from jinja2 import TemplateSyntaxError
    from transformers.utils.chat_template_utils import render_jinja_template

    if not (isinstance(template, str) and has_jinja(template)):
        return "has no Jinja in it"
    if "\0" in template:
        return "is partly zero bytes"
    try:
        render_jinja_template([], chat_template=template)  # compiles it, and renders nothing
    except TemplateSyntaxError as error:
        return f"is not valid Jinja (line {error.lineno}: {first_line(error)})"
    return None
