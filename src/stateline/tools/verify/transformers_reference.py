"""transformers as the reference. It runs with no cache, since several of its caches are wrong."""

import copy
import sys
import warnings
from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import ExitStack, contextmanager
from dataclasses import dataclass
from functools import partial
from typing import Any

import torch
import transformers
from torch import Tensor, nn

from stateline.frontend.prompts import Prompt
from stateline.loading.files import ModelFiles
from stateline.loading.hub import first_line
from stateline.quantization.stored import StoredTensor
from stateline.tools.verify import rounding
from stateline.tools.verify.corrections import correct_config, correct_model
from stateline.tools.verify.reference import IncomparableError, Reference
from stateline.tools.verify.trace import TOP, Top, Trace
from stateline.tools.verify.translation import translate_mamba_name

_FINAL_NORMS = ("norm", "norm_f", "final_layernorm", "embedding_norm")
_MAMBAS = ("mamba", "falcon_mamba", "mamba2")
_HIDDEN_TOKEN = -1
KERNEL_PACKAGES = ("fla", "mamba_ssm", "causal_conv1d")


def knows(model_type: object) -> bool:
    return model_type in transformers.CONFIG_MAPPING


@dataclass
class TransformersReference(Reference):
    """The model as transformers builds it, from the engine's weights, with known bugs corrected."""

    files: ModelFiles
    config: dict[str, Any]
    list_tensors: Callable[[], list[StoredTensor]]
    device: str
    is_unused: Callable[[str], bool]  # by a tensor's name, such as a tower's that isn't loaded
    image_areas: Mapping[str, int]
    _model: Any = None

    name = f"transformers {transformers.__version__}"

    def load(self, precision: str) -> nn.Module:
        dtype = getattr(torch, rounding.working_dtype(precision))
        with _guarded("load"), _without_kernel_packages():
            config_class = transformers.CONFIG_MAPPING[self.config["model_type"]]
            config = config_class.from_dict(copy.deepcopy(self.config))
            corrected = correct_config(config, self.config)
            model, report = _model_class(config).from_pretrained(
                None,
                config=config,
                state_dict=self._read_weights(dtype),
                dtype=dtype,
                output_loading_info=True,
            )
            absent = set(report["missing_keys"]) - {"final_logits_bias"}
            if missing := sorted(name for name in absent if not self.is_unused(name)):
                raise IncomparableError(
                    f"transformers finds no weights for {missing[0]} and {len(missing) - 1} more, "
                    "and would leave them random. Save the model under its usual names."
                )
            self.corrections = corrected + correct_model(model, self.config)
            self._model = model.to(self.device).eval().requires_grad_(False)
            if precision == "fp8":
                _round_to_fp8(model)
        return model

    def unload(self) -> None:
        self._model = None

    def run(self, prompt: Prompt, output: list[int], forced: Sequence[Tensor] = ()) -> Trace:
        streams: dict[int, Tensor] = {}
        encoded: list[Tensor] = []

        def tap(index: int, _: nn.Module, given: tuple[Tensor, ...]) -> tuple[Tensor, ...]:
            streams[index] = given[0][0].cpu()
            return (forced[index][None].to(given[0]), *given[1:]) if forced else given

        # cuDNN would convolve float32 in TF32.
        with _guarded("run"), ExitStack() as hooks, torch.backends.cudnn.flags(enabled=False):
            entrances = _entrances(self._model)
            if forced and len(forced) != len(entrances):
                raise IncomparableError(
                    f"transformers reads the config as {len(entrances) - 1} layers, and Stateline "
                    f"as {len(forced) - 1}. Put hf_overrides into config.json."
                )
            for index, entrance in enumerate(entrances):
                hooks.enter_context(entrance.register_forward_pre_hook(partial(tap, index)))
            if encoder := _end_of_encoder(self._model):
                hook = encoder.register_forward_hook(lambda _, __, out: encoded.append(out))
                hooks.enter_context(hook)
            if prompt.images:
                embedding = self._model.get_input_embeddings()
                hooks.enter_context(embedding.register_forward_pre_hook(self._reveal))
            inputs = self._inputs(prompt, prompt.token_ids + output[:-1])
            on_device = {name: tensor.to(self.device) for name, tensor in inputs.items()}
            logprobs = self._model(**on_device, use_cache=False).logits[0].float().log_softmax(1)

        top = logprobs.topk(min(TOP, logprobs.shape[1]))
        return Trace(
            logprobs[-len(output) :].argmax(1).tolist(),
            Top(top.indices.cpu(), top.values.cpu()),
            _with_skipped_layers(streams, forced),
            _without_padding(encoded[0], prompt) if encoded else None,
        )

    def _read_weights(self, dtype: torch.dtype) -> dict[str, Tensor]:
        """Read the engine's own weight files, which transformers might not choose or find.

        Quantized matrices are unpacked, so that it runs a plain model with the same numbers.
        """
        rename = translate_mamba_name if self.config["model_type"] in _MAMBAS else str
        return {
            rename(each.name): each.method.dequantize(each.read_all(), dtype)
            for each in self.list_tensors()
        }

    def _inputs(self, prompt: Prompt, token_ids: list[int]) -> dict[str, Tensor]:
        tokens = torch.tensor([token_ids])
        if prompt.encoder_prompt:
            return {
                "input_ids": torch.tensor([prompt.encoder_prompt.token_ids]),
                "decoder_input_ids": tokens,
            }
        if not prompt.images:
            return {"input_ids": tokens}
        if prompt.encoder_inputs[0].columns:
            return self._inline_image_inputs(prompt, tokens)
        return {"input_ids": tokens, **self._tiled_image_inputs(prompt, len(token_ids))}

    def _process_images(self, processor_class: Any, prompt: Prompt) -> dict[str, Any]:
        from stateline.frontend.multimodal.images import read_image

        settings = copy.deepcopy({**(self.files.image_processor_config or {}), **self.image_areas})
        pictures = [read_image("An image", given) for given in prompt.images]
        return dict(processor_class.from_dict(settings)([pictures], return_tensors="pt"))

    def _inline_image_inputs(self, prompt: Prompt, tokens: Tensor) -> dict[str, Tensor]:
        """An image token that the model generated is text, so it goes in as `_HIDDEN_TOKEN`."""
        marks = tokens == self._model.config.image_token_id
        generated = marks & (torch.arange(tokens.shape[1]) >= len(prompt.token_ids))
        return self._process_images(transformers.Qwen2VLImageProcessorPil, prompt) | {
            "input_ids": tokens.masked_fill(generated, _HIDDEN_TOKEN),
            "mm_token_type_ids": (marks & ~generated).int(),
        }

    def _reveal(self, _: nn.Module, given: tuple[Tensor]) -> Tensor:
        return given[0].masked_fill(given[0] == _HIDDEN_TOKEN, self._model.config.image_token_id)

    def _tiled_image_inputs(self, prompt: Prompt, length: int) -> dict[str, Tensor]:
        from transformers.models.mllama.processing_mllama import get_cross_attention_token_mask

        inputs = self._process_images(transformers.MllamaImageProcessorPil, prompt)
        (tile_counts,) = inputs.pop("num_tiles")
        mask = torch.zeros(1, length, *inputs["aspect_ratio_mask"].shape[1:])
        mark = self._model.config.image_token_index
        seen_by = get_cross_attention_token_mask(prompt.token_ids, mark)
        for image, (first, end) in enumerate(seen_by):
            # The output sees what the end of the prompt does.
            end = length if end in (-1, len(prompt.token_ids)) else end
            mask[0, first:end, image, : tile_counts[image]] = 1
        return inputs | {"cross_attention_mask": mask}


def _model_class(config: Any) -> Any:
    if config.is_encoder_decoder:
        return transformers.MODEL_FOR_SEQ_TO_SEQ_CAUSAL_LM_MAPPING[type(config)]
    if hasattr(config, "vision_config"):
        return transformers.MODEL_FOR_IMAGE_TEXT_TO_TEXT_MAPPING[type(config)]
    return transformers.MODEL_FOR_CAUSAL_LM_MAPPING[type(config)]


def _entrances(model: Any) -> list[nn.Module]:
    """Return the modules whose inputs are a trace's streams."""
    if model.config.is_encoder_decoder:  # each of its layers ends in the norm that ours begin with
        decoder = model.base_model.decoder
        return [decoder.layernorm_embedding, *(layer.final_layer_norm for layer in decoder.layers)]
    trunk = getattr(model.base_model, "language_model", model.base_model)
    (final_norm,) = (getattr(trunk, name) for name in _FINAL_NORMS if hasattr(trunk, name))
    return [*trunk.layers, final_norm]


def _end_of_encoder(model: Any) -> nn.Module | None:
    if model.config.is_encoder_decoder:
        return model.base_model.encoder.layers[-1].final_layer_norm
    if tower := getattr(model.base_model, "visual", None):
        return tower.merger
    return getattr(model.base_model, "multi_modal_projector", None)


def _with_skipped_layers(streams: dict[int, Tensor], forced: Sequence[Tensor]) -> list[Tensor]:
    """Fill in the streams of the cross-attention layers that Mllama skips without an image."""
    for index in reversed(range(len(forced))):
        if index not in streams:
            streams[index], streams[index + 1] = streams[index + 1], forced[index]
    return [streams[index] for index in sorted(streams)]


def _without_padding(encoded: Tensor, prompt: Prompt) -> Tensor:
    inputs = prompt.encoder_inputs
    if inputs[0].columns:  # inline images have none
        return encoded.cpu()
    padded = encoded.reshape(len(inputs), -1, encoded.shape[-1]).cpu()
    return torch.cat([rows[: given.length] for rows, given in zip(padded, inputs, strict=True)])


def _round_to_fp8(model: nn.Module) -> None:
    """Simulate FP8 in the layers' linears and stacked experts, for weights and inputs."""
    linears = []
    for name, module in model.named_modules():
        if ".layers." in name and (isinstance(module, nn.Linear) or name.endswith(".experts")):
            linears.append(module)
            for weight in module.parameters(recurse=False):
                if weight.dim() > 1:
                    weight.data = rounding.round_to_fp8(weight.data)
    rounding.round_inputs_to_fp8(linears)


@contextmanager
def _without_kernel_packages() -> Iterator[None]:
    """Hide optional CUDA kernels from transformers. They fail on a CPU, and round more on a GPU."""
    hidden = [name for name in KERNEL_PACKAGES if name not in sys.modules]
    sys.modules.update(dict.fromkeys(hidden))  # type: ignore[arg-type]
    try:
        yield
    finally:
        for name in hidden:
            del sys.modules[name]


@contextmanager
def _guarded(activity: str) -> Iterator[None]:
    """Keep transformers quiet, and turn its failures into a reason."""
    log = transformers.utils.logging
    verbosity, had_bars = log.get_verbosity(), log.is_progress_bar_enabled()
    log.set_verbosity_error()
    log.disable_progress_bar()
    try:
        with warnings.catch_warnings(action="ignore"):
            yield
    except IncomparableError:
        raise
    except Exception as error:  # another library's model can raise anything
        raise IncomparableError(
            f"transformers {transformers.__version__} can't {activity} this model: "
            f"{first_line(error)}."
        ) from error
    finally:
        log.set_verbosity(verbosity)
        if had_bars:
            log.enable_progress_bar()
