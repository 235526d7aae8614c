"""The forms of a prompt, and of an adapter's request, under vLLM's names."""

from dataclasses import dataclass
from typing import Any, TypedDict

from stateline.config import checks


class _PromptOptions(TypedDict, total=False):
    multi_modal_data: dict[str, Any] | None  # {"image": one image or a list}
    cache_salt: str | None  # only prompts with the same salt share cached prefixes


class TextPrompt(_PromptOptions):
    """A prompt to be tokenised."""

    prompt: str


class TokensPrompt(_PromptOptions):
    """A prompt that is already token ids."""

    prompt_token_ids: list[int]


SingletonPrompt = str | list[int] | TextPrompt | TokensPrompt


class ExplicitEncoderDecoderPrompt(TypedDict):
    """An encoder-decoder's input, and the start of its output."""

    encoder_prompt: SingletonPrompt
    decoder_prompt: SingletonPrompt | None


PromptType = SingletonPrompt | ExplicitEncoderDecoderPrompt


@dataclass(unsafe_hash=True)
class LoRARequest:
    """Names the folder, or the hub name, of an adapter that PEFT has saved."""

    lora_name: str
    lora_int_id: int  # for `remove_lora` and `list_loras`. Only content tells adapters apart
    lora_path: str = ""
    base_model_name: str | None = None
    load_inplace: bool = False  # read the files again, even if they seem unchanged
    is_3d_lora_weight: bool = False  # unused, since the tensors' names tell

    def __post_init__(self) -> None:
        checks.text("lora_name", self.lora_name)
        checks.integer("lora_int_id", self.lora_int_id, 1)
        self.lora_path = checks.name_or_path("lora_path", self.lora_path)
