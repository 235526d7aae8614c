"""The reference for a model that transformers can't run: our PyTorch kernels, in one pass.

It shares the model's file with the engine, so it checks kernels and memory, but not that file.
"""

from collections.abc import Sequence
from dataclasses import replace
from typing import Any

from torch import Tensor, nn

from stateline.config.engine import EngineConfig
from stateline.frontend.prompts import Prompt
from stateline.layers.linear import Linear
from stateline.tools.verify import rounding
from stateline.tools.verify.probe import Case, Probe
from stateline.tools.verify.reference import Reference
from stateline.tools.verify.trace import Trace


class OwnReference(Reference):
    """Stateline on its PyTorch kernels, with each sequence prefilled in one step."""

    def __init__(self, engine: EngineConfig, device: Any, longest: int, why: str) -> None:
        self.name = f"Stateline's own PyTorch path, since {why}"
        self._probe: Probe | None = None
        self._config = EngineConfig(
            engine.model,
            engine.revision,
            engine.download_dir,
            engine.hf_overrides,
            engine.load_format,
            device=device,
            kernels="torch",
            max_model_len=longest,
            max_num_seqs=1,
            max_num_batched_tokens=longest,
            max_images=engine.max_images,
            mm_processor_kwargs=engine.mm_processor_kwargs,
            language_model_only=engine.language_model_only,
            enable_prefix_caching=False,
        )

    def load(self, precision: str) -> nn.Module:
        dtype: Any = rounding.working_dtype(precision)
        config = replace(self._config, dtype=dtype, mamba_ssm_cache_dtype=dtype)
        self._probe = Probe(replace(config, quantization="fp8") if precision == "fp8" else config)
        decoder = self._probe.decoder
        assert decoder is not None
        if precision == "fp8":
            linears = [each for each in decoder.modules() if isinstance(each, Linear)]
            rounding.round_inputs_to_fp8(linears)
        return decoder

    def unload(self) -> None:
        self._probe = None

    def run(self, prompt: Prompt, output: list[int], forced: Sequence[Tensor] = ()) -> Trace:
        assert self._probe
        whole = prompt._replace(token_ids=prompt.token_ids + output[:-1])
        trace = self._probe.tapped(Case(whole, 1), forced)
        # Of equals the lowest id is taken, as the sampler does.
        token_ids, logprobs = trace.top.rows(slice(-len(output), None))
        best = token_ids.where(logprobs == logprobs[:, :1], token_ids.max())
        return replace(trace, chosen=best.amin(1).tolist())
