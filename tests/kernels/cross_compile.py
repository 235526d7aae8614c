"""Compiles a hybrid model's kernels for a GPU that need not be present, and prints them as JSON.

    python -m tests.kernels.cross_compile CAPABILITY [DTYPE] [MODEL] [DRAFTS] [OPTIONS] [LORA_RANK]

OPTIONS may hold `8-bit` or `float32-state`, for such memory, and `invariant`.

The interpreter must be off, so this is a process of its own. Launches compile and do nothing else.
"""

import json
import random
import sys
from types import SimpleNamespace

import torch
import triton
from triton.backends.compiler import GPUTarget

from stateline.cache.layout import lay_out
from stateline.config.engine import LoRAConfig, SpeculativeConfig
from stateline.kernels import Arena, Context
from stateline.kernels.interface.drafts import DraftTokens
from stateline.kernels.invariant.triton_backend import InvariantTritonKernels
from stateline.kernels.state_format import arena_dtypes
from stateline.kernels.triton import TritonKernels
from stateline.loading.loader import load_weights
from stateline.models import build_model
from stateline.models.base.model import ImageOptions
from stateline.protocol.worker_messages import PrefillChunk, SchedulerOutput
from stateline.sampling_params import SamplingParams
from stateline.worker.input_batch import InputBatch
from stateline.worker.lora.slots import AdapterSlots
from stateline.worker.model_runner import ModelRunner
from stateline.worker.startup.sizing import Limits
from stateline.worker.startup.warm_up import warm_up

# The heads of published models, in models narrow enough for the CPU's GEMMs.
SMALL = {
    "vocab_size": 9000,
    "hidden_size": 1024,
    "intermediate_size": 256,
    "num_hidden_layers": 3,
    "num_attention_heads": 8,
    "num_key_value_heads": 2,
}
OWN = {
    "bamba": {"attn_layer_indices": [0, 2], "mamba_n_heads": 32, "mamba_d_state": 128},
    "jamba": {"attn_layer_offset": 1, "num_experts": 4},
    "lfm3": {"layer_types": ["conv", "sliding_attention", "full_attention"]},
    "kimi_linear": {
        "layer_types": ["linear_attention", "full_attention", "linear_attention"],
        "linear_num_heads": 8,
        "num_key_value_heads": 8,
        "num_experts": 16,
        "moe_intermediate_size": 64,
    },
    "qwen3_next": {"full_attention_interval": 3, "num_experts": 32},
    "zamba2": {
        "layers_block_type": ["mamba", "hybrid", "hybrid"],
        "n_mamba_heads": 20,
        "hidden_size": 640,
    },
}
CONFIGS = {name: {"model_type": name, **SMALL, **own} for name, own in OWN.items()}
TOWER = {"depth": 1, "hidden_size": 288, "num_heads": 4, "out_hidden_size": 1024}
CONFIGS["qwen3_5"] = SMALL | {
    "model_type": "qwen3_5",
    "full_attention_interval": 3,
    "vision_config": TOWER,
    "image_token_id": 1,
}
LIMITS = Limits(
    max_num_seqs=300, max_num_batched_tokens=600, max_model_len=512, max_encoder_inputs=1
)


class Kernels(TritonKernels):
    def sample(self, *args):
        """No kernel runs, so the ids would be whatever the memory held."""
        return super().sample(*args).zero_()

    def prepare_inputs(self, step, progress):
        super().prepare_inputs(step, progress)
        step.token_ids.zero_()

    def lookup_ngrams(self, *args):
        return DraftTokens(*(x.zero_() for x in super().lookup_ngrams(*args)))

    def trim_drafts(self, *args):
        return super().trim_drafts(*args).zero_()

    def accept_drafts(self, *args):
        return super().accept_drafts(*args).zero_()


class InvariantKernels(Kernels, InvariantTritonKernels):
    pass


def pretend_gpu(capability):
    driver = SimpleNamespace(
        get_current_target=lambda: GPUTarget("cuda", capability, 32),
        get_current_device=lambda: 0,
        get_current_stream=lambda device: 0,
    )
    triton.runtime.driver.set_active(driver)


def compile_instead_of_launching(capability):
    """Returns the list that each new kernel is added to."""
    pretend_gpu(capability)
    compiled, run = [], triton.JITFunction.run

    def compile_only(self, *args, warmup, **options):
        kernel = run(self, *args, warmup=True, **options)
        if kernel not in compiled:
            compiled.append(kernel)

    triton.JITFunction.run = compile_only
    return compiled


def make_runner(
    config, dtype, pages, drafts=0, narrow=False, lora_rank=0, invariant=False, state=None
):
    draft_head = bool(drafts) and config["model_type"] == "qwen3_next"
    images = ImageOptions(lambda: {"patch_size": 16, "max_pixels": 512 * 32**2})
    model = build_model(
        config, {}, with_draft_head=draft_head, images=images, batch_invariant=invariant
    )
    load_weights(model, None, "dummy", torch.device("cpu"), dtype)
    decoder = model.decoder
    state = state or (torch.float16 if dtype == torch.bfloat16 else dtype)
    dtypes = arena_dtypes(dtype, torch.int8 if narrow else state, fp8_kv=narrow)
    itemsizes = {name: of.itemsize for name, of in dtypes.items()}
    layout = lay_out(decoder.memory_specs(), itemsizes, drafts)
    rows, length = LIMITS.max_num_seqs, LIMITS.max_model_len
    encoded = length if decoder.encoder else 0
    arena = Arena(layout, pages, rows, length, dtypes, torch.device("cpu"), encoded)
    speculation = SpeculativeConfig(
        drafts, shortest_ngram=1, longest_ngram=2, draft_head=draft_head
    )
    lora = LoRAConfig(slots=8, max_rank=lora_rank, max_expert_rank=lora_rank, cached=8)
    adapters = AdapterSlots(decoder, lora, dtype, torch.device("cpu")) if lora_rank else None
    speculation = speculation if drafts else None
    kernels = InvariantKernels() if invariant else Kernels()
    runner = ModelRunner(decoder, kernels, arena, speculation, adapters=adapters)
    runner.forward.adapter_slots[::2] = bool(adapters)
    return runner


@torch.inference_mode()
def main(capability, dtype="bfloat16", model="bamba", drafts=0, memory="", lora_rank=0):
    options = {"dtype": getattr(torch, dtype), "drafts": int(drafts), "narrow": "8-bit" in memory}
    options |= {"lora_rank": int(lora_rank), "invariant": "invariant" in memory}
    options["state"] = torch.float32 if "float32-state" in memory else None
    compiled = compile_instead_of_launching(int(capability))
    warm_up(make_runner(CONFIGS[model], pages=1, **options), LIMITS)
    runner = make_runner(CONFIGS[model], pages=8, **options)
    at_start_up, rng = len(compiled), random.Random(0)
    for singles in (0, 1, 3, 16, 17, 48, 65, 150, 290):
        sizes = [1] * singles + [rng.randint(2, 99) for _ in range(rng.randint(not singles, 2))]
        chunks = [PrefillChunk(row, 0, [0] * size, True, [], 0) for row, size in enumerate(sizes)]
        runner.forward.run(InputBatch(SchedulerOutput(chunks=chunks)))
    for singles in (1, 2, 3, 5, 9):  # with no prompt beside them, these take fused kernels
        runner.forward.run(InputBatch(SchedulerOutput(decode_rows=list(range(singles)))))
    runner.forward.run(
        InputBatch(SchedulerOutput(chunks=[PrefillChunk(0, 0, [0] * 333, True, [], 0)]))
    )
    if tower := runner.forward.decoder.encoder:
        context = Context(runner.forward.kernels)
        for tokens in (3, 17, 60, 77, 300):
            given = tower._blank_row(tokens).data
            tower({name: torch.from_numpy(it) for name, it in given.items()}, tokens, context)
    width = int(drafts) + 1
    for rows in (1, 3, 17, 48) if width > 1 else ():
        chunks = [PrefillChunk(rows, 0, [0] * rng.randint(1, 99), True, [], 0)] * (rows % 2)
        step = SchedulerOutput(decode_rows=list(range(rows)), query_len=width, chunks=chunks)
        runner.sampler.params = dict.fromkeys(range(rows + 1), SamplingParams())
        runner.execute_model(step)
        runner.sample_tokens(None)
    report = [
        {"name": kernel.name, "shared": kernel.metadata.shared, "late": index >= at_start_up}
        for index, kernel in enumerate(compiled)
    ]
    print(json.dumps(report))
    return compiled


if __name__ == "__main__":
    main(*sys.argv[1:])
