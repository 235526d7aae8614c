"""What each feature does to a scenario's checkpoint and engine."""

import shutil
from dataclasses import replace
from functools import cache, partial
from itertools import count
from math import nan

import torch
from safetensors.torch import load_file, save_file

from stateline import SamplingParams
from tests.checkpoints import edit_config, with_every_expert
from tests.draft_heads import mtp, with_draft_head
from tests.engine.late_link import copying_late
from tests.engine.parity import draft_model, make_llm, ngrams
from tests.internals import arena_bytes, evict_to_host, preempt_at, snapshot_answers
from tests.lora.adapters import write_adapter
from tests.quantization import packing
from tests.quantization.checkpoints import is_matrix, write_fp8
from tests.rollouts.trainer import reload
from tests.together.scenario import (
    LETTERS,
    POISON,
    new_request,
)

MAMBA1 = {"mamba", "falcon_mamba", "jamba"}
EMBEDDINGS = ("embed_tokens.weight", "embeddings.weight")


def arguments(**choices):
    """Pass LLM one of the listed values of each argument."""

    def choose(scenario, rng):
        scenario.arguments |= {name: rng.choice(values) for name, values in choices.items()}

    return choose


def bfloat16(scenario, rng):
    folder = with_every_expert(scenario.folder, scenario.scratch / "bfloat16")
    scenario.folder = scenario.oracle_folder = folder
    scenario.arguments["dtype"], scenario.tolerance = "bfloat16", torch.bfloat16


def fp8(scenario, rng):
    _, scenario.oracle_folder = write_fp8(scenario.folder, scenario.scratch)
    scenario.arguments["quantization"] = "fp8"


def packed_weights(scenario, rng):
    """Two ranks would cut the groups of other widths, and GPTQ's layouts have no stacks."""
    name = rng.choice([name for name in packing.FORMATS if "fp8" not in name])

    def chosen(tensor_name, tensor):
        fits = not name.startswith(("gptq", "awq")) or (tensor.dim() == 2 and len(tensor) % 8 == 0)
        return is_matrix(tensor_name, tensor) and tensor.shape[-1] % 32 == 0 and fits

    config, pack, _ = packing.FORMATS[name]
    folders = packing.write(scenario.folder, scenario.scratch, config, pack, chosen)
    scenario.folder, scenario.oracle_folder = folders


def narrow_the_memory(scenario, rng):
    """FP8 KV moves these tiny models far from transformers, so a plain engine with it judges."""
    folder = with_every_expert(scenario.folder, scenario.scratch / "narrow")
    scenario.folder = scenario.oracle_folder = folder
    scenario.arguments["kv_cache_dtype"], scenario.tolerance = "fp8", torch.bfloat16
    if scenario.kind not in MAMBA1:
        scenario.arguments["mamba_ssm_cache_dtype"] = "int8"

    @cache
    def plain(folder):
        return make_llm(folder, kv_cache_dtype="fp8", enable_prefix_caching=False)

    def oracle(request, token_ids):
        # BART's plain prompt is its encoder's.
        source = {"encoder_prompt": request.prompt} if scenario.kind == "bart" else {}
        whole = replace(request, prompt=source | request.prompt | {"prompt_token_ids": token_ids})
        params = SamplingParams(max_tokens=1, prompt_logprobs=-1, logprobs=-1)
        (result,) = plain(scenario.folder_for(request)).generate(
            whole.as_sent, params, use_tqdm=False
        )
        rows = [*result.prompt_logprobs[1:], *result.outputs[0].logprobs]
        return torch.tensor([[row[token].logprob for token in sorted(row)] for row in rows])

    scenario.oracle = oracle


def tune_adapters(scenario, rng):
    """There may be one slot for the two, so that they take turns.

    Stronger adapters double a tiny Zamba2's error in bfloat16, in transformers too.
    """
    scenario.arguments |= {"enable_lora": True, "max_loras": rng.choice([1, 2])}
    scenario.arguments["max_lora_rank"] = 32  # some versions of PEFT double a fused stack's rank
    scenario.tuned = [
        write_adapter(
            scenario.oracle_folder, scenario.scratch / f"tuned{seed}", seed, r=rank, strength=0.25
        )
        for seed, rank in enumerate([2, 9])
    ]


def speculate_with_ngrams(scenario, rng, adaptive):
    scenario.arguments["speculative_config"] = ngrams(rng.randint(1, 4), adaptive=adaptive)


def speculate_with_a_model(scenario, rng, adaptive):
    """It drafts for itself, and is right except where a bias or a penalty decides."""
    config = draft_model(scenario.oracle_folder, rng.randint(1, 3), adaptive=adaptive)
    scenario.arguments["speculative_config"] = config


def speculate_with_a_head(scenario, rng):
    """A random head is seldom right, so this one expects a letter to be repeated."""
    scenario.folder = with_draft_head(scenario.folder, scenario.scratch / "head", repeats=LETTERS)
    adaptive = rng.choice([False, False, None])
    scenario.arguments["speculative_config"] = mtp(rng.randint(1, 3), adaptive=adaptive)


def poison_an_embedding(scenario, rng):
    folder = scenario.folder = shutil.copytree(scenario.folder, scenario.scratch / "poisoned")
    tensors = load_file(folder / "model.safetensors")
    name = next((name for name in tensors if name.endswith(EMBEDDINGS)), None)
    if not any(name.endswith("lm_head.weight") for name in tensors):
        tensors["lm_head.weight"] = tensors[name].clone()
    if name is None:
        name = "model.embed_tokens.weight"
        tensors[name] = tensors["lm_head.weight"].clone()
    tensors[name][POISON] = nan
    save_file(tensors, folder / "model.safetensors", {"format": "pt"})
    edit_config(folder, tie_word_embeddings=False)


def shrink_the_arena(scenario, rng):
    """The opening's two long prompts fit, but only one of them can grow past 64 tokens."""
    llm = scenario.start(device="cpu", kernels="cpp")
    scenario.arguments["kv_cache_memory_bytes"] = arena_bytes(llm, sequences=2, tokens=64)


def reuse_prefixes(scenario, rng):
    scenario.arguments["enable_prefix_caching"] = True
    if rng.choice([True, False]):
        scenario.on_start.append(snapshot_answers)


def keep_on_the_host(scenario, rng):
    """Copies are late, and the arena loses its cache before the second call and every other."""

    def evict_between_calls(llm):
        generate, calls = llm.generate, count()

        def evict_and_generate(*arguments, **options):
            if next(calls) % 2:
                evict_to_host(llm)
            return generate(*arguments, **options)

        llm.generate = evict_and_generate

    scenario.arguments |= {"enable_prefix_caching": True, "kv_offloading_size": 8 / 1024}
    scenario.on_start += [copying_late, evict_between_calls]


def preempt_by_hand(scenario, rng):
    scenario.on_start.append(partial(preempt_at, lengths=[rng.randint(3, 66) for _ in range(2)]))


def train_in_the_loop(scenario, rng):
    """The engine first answers with wrong norms. Later it sleeps before every third call."""
    tensors = load_file(scenario.folder / "model.safetensors")
    norms = {name: tensor for name, tensor in tensors.items() if name.endswith("norm.weight")}

    def start_with_other_weights(llm):
        reload(llm, weights_iterator={name: tensor + 1 for name, tensor in norms.items()})
        request = new_request(*scenario.prompts(30), 1, letters=False)
        llm.generate(request.as_sent, request.params, use_tqdm=False)
        reload(llm, weights_iterator=norms)

    def sleep_between_calls(llm):
        generate, calls = llm.generate, count(1)

        def sleep_and_generate(*arguments, **options):
            if next(calls) % 3 == 0:
                llm.sleep(level := rng.choice([1, 2, 2]))
                llm.wake_up()
                if level == 2:
                    reload(llm, weights_iterator=rng.choice([None, tensors]))
            return generate(*arguments, **options)

        llm.generate = sleep_and_generate

    scenario.arguments["enable_sleep_mode"] = True
    scenario.on_start = [start_with_other_weights, *scenario.on_start, sleep_between_calls]
