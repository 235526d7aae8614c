"""The features that a scenario may combine. A new one joins with an entry in FEATURES."""

import shutil
from collections.abc import Callable
from dataclasses import replace
from functools import cache, partial
from importlib.util import find_spec
from itertools import count
from math import nan
from random import Random
from typing import NamedTuple

import torch
from safetensors.torch import load_file, save_file

from stateline import SamplingParams, StructuredOutputsParams
from stateline.layers.matrix import matrices_of
from tests.checkpoints import edit_config, with_every_expert
from tests.draft_heads import KINDS_WITH_A_HEAD, mtp, with_draft_head
from tests.encoders import IMAGE, picture
from tests.engine.late_link import copying_late
from tests.engine.parity import draft_model, make_llm, ngrams
from tests.frontend.tiny_tokenizers import EOS
from tests.internals import arena_bytes, evict_to_host, preempt_at, snapshot_answers, workers_of
from tests.lora.adapters import write_adapter
from tests.quantization import packing
from tests.quantization.checkpoints import is_matrix, write_fp8
from tests.qwen_images import with_images
from tests.rollouts.trainer import reload
from tests.together.scenario import (
    LETTERS,
    NEVER_SAMPLED,
    POISON,
    Outcome,
    Request,
    Scenario,
    new_request,
)


class Feature(NamedTuple):
    happened: Callable[[Outcome], object]  # turns go on until this is true
    engine: Callable[[Scenario, Random], None] | None = None  # these run in the table's order
    request: Callable[[Request, Random], None] | None = None  # for some of the requests
    # Features of one group exclude each other: in an engine, or else in a request.
    group: str | None = None
    possible: Callable[[str, bool], bool] = lambda kind, on_gpu: True
    rare: bool = False  # few architectures have it, so it goes before the rest of its group


# What features do to the engine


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
    """There may be one slot for the two, so that they take turns."""
    scenario.arguments |= {"enable_lora": True, "max_loras": rng.choice([1, 2])}
    scenario.tuned = [
        write_adapter(scenario.oracle_folder, scenario.scratch / f"tuned{seed}", seed, r=rank)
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
    llm = scenario.start(device="cpu", kernels="torch")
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


# What features do to a request


def options(**choices):
    """Pass SamplingParams one of the listed values of each option."""

    def choose(request, rng):
        request.options |= {name: rng.choice(values) for name, values in choices.items()}

    return choose


def sample(request, rng):
    request.options |= {"temperature": 1, "seed": rng.randrange(100), "top_k": rng.choice([0, 2])}


def several_choices(request, rng):
    sample(request, rng)
    request.options["n"] = rng.randint(2, 3)


def stop_at_a_string(request, rng):
    stops = [bytes(rng.choices(LETTERS, k=size)).decode() for size in (2, 2, 3)]
    request.options |= {"stop": stops, "max_tokens": 12}
    request.use_letters()
    sample(request, rng)


def stop_at_a_token(request, rng):
    """The stop may come inside accepted drafts: of n-grams in the prompt, or of a draft model."""
    request.options |= {"min_tokens": rng.choice([0, 0, 3]), "max_tokens": 12}
    if rng.random() < 0.5:
        request.use_letters()
        request.append(rng.choices(LETTERS, k=12))
        request.options["stop_token_ids"] = [rng.choice(LETTERS)]
    else:
        request.options |= {
            "stop_token_ids": rng.sample(range(128), 64),
            "logit_bias": NEVER_SAMPLED,
        }


def follow_a_grammar(request, rng):
    form = StructuredOutputsParams(regex="(a[bc]){5}")
    request.options |= {"structured_outputs": form, "ignore_eos": False, "max_tokens": 12}
    request.allowed = dict(enumerate([LETTERS[:1], LETTERS[1:]] * 5 + [[EOS]]))


def think_within_a_budget(request, rng):
    budget = request.options["thinking_token_budget"] = rng.randint(0, 6)
    request.options["max_tokens"] = budget + 10
    request.use_letters()
    request.append(b"<think>")
    request.allowed = {place: [token] for place, token in enumerate(b"</think>", budget)}


def ban_words(request, rng):
    """The letter "a" is never banned, so some letter is always left."""
    words = [bytes([*rng.choices(LETTERS, k=size), rng.choice(b"bc")]) for size in (1, 1, 2, 3)]
    request.options["bad_words"] = [word.decode() for word in words]
    request.use_letters()


def allow_a_few_tokens(request, rng):
    request.options["allowed_token_ids"] = [*LETTERS[:2], *rng.sample(range(128), 5)]


def prioritise(request, rng):
    request.arguments["priority"] = rng.choice([-1, 1, 2])


def use_an_adapter(request, rng):
    request.adapter = rng.randrange(2)


def show_the_same_image(request, rng):
    """The text before it differs, so its features are cached where its prefix isn't."""
    if not request.prompt.get("multi_modal_data", {}).get("image"):
        token_ids = [*rng.choices(range(128), k=rng.randint(0, 3)), IMAGE]
        request.prompt |= with_images(token_ids + request.prompt["prompt_token_ids"], SAME_IMAGE)


def meet_a_nan(request, rng):
    request.append([POISON, *LETTERS[: rng.randint(0, 3)]])
    request.fails = True


def abort(request, rng):
    request.abort_after = rng.randint(1, 8)


# How to tell that they happened


def counted(name):
    return lambda outcome: outcome.counters[name]


def some_choice(feature, condition):
    return lambda outcome: any(map(condition, outcome.choices(feature)))


def choices_differed(outcome):
    return any(len({str(it.token_ids) for it in each.outputs}) > 1 for _, each in outcome.answers)


def both_adapters_answered(outcome):
    return {0, 1} <= {it.adapter for it, result in outcome.answers if result.outputs[0].token_ids}


def a_prompt_was_chunked(outcome):
    budget = outcome.llm.facts.max_num_batched_tokens
    return any(
        len(it.prompt_token_ids) - it.num_cached_tokens > budget for _, it in outcome.answers
    )


def an_image_was_repeated(outcome):
    media = (it.prompt.get("multi_modal_data", {}) for it, _ in outcome.answers)
    return sum(each.get("image") == [SAME_IMAGE] for each in media) > 1


def ran_on_several_ranks(outcome):
    return len(workers_of(outcome.llm)) > 1


def holds_packed_weights(outcome):
    decoder = workers_of(outcome.llm)[0].model.decoder
    return any(matrix.data.dtype == torch.uint8 for matrix in matrices_of(decoder))


def on_the_cpu(kind, on_gpu):
    return not on_gpu


def with_llguidance(kind, on_gpu):
    return not on_gpu or bool(find_spec("llguidance"))


def with_peft(kind, on_gpu):
    return not on_gpu or bool(find_spec("peft"))


MAMBA1 = {"mamba", "falcon_mamba", "jamba"}
SAME_IMAGE = picture(12, 8, seed=99)
EMBEDDINGS = ("embed_tokens.weight", "embeddings.weight")
# No KV grows in the first four once they have a prompt, and the arena of the others always has room
# for a whole input.
NEVER_FULL = {"mamba", "falcon_mamba", "mamba2", "mistral", "mllama", "bart"}
accepted = counted("spec_decode_num_accepted_tokens")

FEATURES = {
    "bfloat16": Feature(lambda it: it.llm.facts.dtype == "bfloat16", bfloat16, group="precision"),
    # Only FP8 weights match this oracle. A GPU would also round the inputs of their GEMMs.
    "fp8": Feature(lambda it: it.answers, fp8, group="precision", possible=on_the_cpu),
    "packed weights": Feature(holds_packed_weights, packed_weights, group="precision"),
    "8-bit memory": Feature(
        lambda it: it.llm.facts.kv_cache_dtype == "fp8", narrow_the_memory, group="precision"
    ),
    "adapters": Feature(both_adapters_answered, tune_adapters, use_an_adapter, possible=with_peft),
    "reuse": Feature(counted("prefix_cache_hits"), reuse_prefixes, group="reuse"),
    "host tier": Feature(counted("external_prefix_cache_hits"), keep_on_the_host, group="reuse"),
    "ngrams": Feature(accepted, partial(speculate_with_ngrams, adaptive=False), group="drafts"),
    "adaptive ngrams": Feature(
        accepted, partial(speculate_with_ngrams, adaptive=None), group="drafts"
    ),
    "draft model": Feature(
        accepted, partial(speculate_with_a_model, adaptive=False), group="drafts"
    ),
    "adaptive draft model": Feature(
        accepted, partial(speculate_with_a_model, adaptive=None), group="drafts"
    ),
    "draft head": Feature(
        accepted,
        speculate_with_a_head,
        group="drafts",
        possible=lambda kind, on_gpu: kind in KINDS_WITH_A_HEAD,
        rare=True,
    ),
    "token budget": Feature(a_prompt_was_chunked, arguments(max_num_batched_tokens=[13, 23, 40])),
    # These ranks are threads, which can't capture graphs side by side.
    "tensor parallel": Feature(
        ran_on_several_ranks,
        arguments(tensor_parallel_size=[2], enable_expert_parallel=[True, False]),
        group="ranks",
        possible=on_the_cpu,
    ),
    "pipeline parallel": Feature(
        ran_on_several_ranks, arguments(pipeline_parallel_size=[2]), None, "ranks", on_the_cpu
    ),
    "nan": Feature(
        some_choice("nan", lambda it: it.finish_reason == "error"),
        poison_an_embedding,
        meet_a_nan,
        group="ending",
        possible=lambda kind, on_gpu: kind != "bart",  # whose head is always its embedding
    ),
    "small arena": Feature(
        counted("num_preemptions"),
        shrink_the_arena,
        group="preemption",
        possible=lambda kind, on_gpu: kind not in NEVER_FULL,
    ),
    "forced preemption": Feature(
        counted("num_preemptions"),
        preempt_by_hand,
        group="preemption",
        possible=lambda kind, on_gpu: kind in NEVER_FULL,
    ),
    "rollouts": Feature(lambda it: workers_of(it.llm)[0].status().weights_epoch, train_in_the_loop),
    "sampling": Feature(some_choice("sampling", lambda it: it.token_ids), request=sample),
    "n": Feature(choices_differed, request=several_choices),
    "penalties": Feature(
        some_choice("penalties", lambda it: len(it.token_ids) > 1),
        request=options(presence_penalty=[0, 1.0], frequency_penalty=[0.3, -0.2]),
    ),
    "prompt logprobs": Feature(
        lambda it: any(result.finished and result.prompt_logprobs for _, result in it.answers),
        request=options(prompt_logprobs=[1, 2]),
    ),
    "stop strings": Feature(
        some_choice("stop strings", lambda it: it.stop_reason),
        request=stop_at_a_string,
        group="ending",
    ),
    "stop tokens": Feature(
        some_choice("stop tokens", lambda it: it.stop_reason),
        request=stop_at_a_token,
        group="ending",
    ),
    "grammar": Feature(
        some_choice("grammar", lambda it: it.finish_reason == "stop"),
        request=follow_a_grammar,
        group="ending",
        possible=with_llguidance,
    ),
    "thinking budget": Feature(
        some_choice("thinking budget", lambda it: "</think>" in it.text),
        request=think_within_a_budget,
        group="ending",
        # A plain prompt goes to BART's encoder, so it opens no think block.
        possible=lambda kind, on_gpu: kind != "bart" and with_llguidance(kind, on_gpu),
    ),
    "bad words": Feature(
        some_choice("bad words", lambda it: len(it.token_ids) > 4),
        request=ban_words,
        group="ending",
    ),
    "allowed tokens": Feature(
        some_choice("allowed tokens", lambda it: it.token_ids),
        request=allow_a_few_tokens,
        group="ending",
    ),
    "priorities": Feature(some_choice("priorities", lambda it: it.token_ids), request=prioritise),
    "repeated image": Feature(
        an_image_was_repeated,
        request=show_the_same_image,
        possible=lambda kind, on_gpu: kind == "mllama" or kind.endswith("_images"),
    ),
    "aborts": Feature(some_choice("aborts", lambda it: not it.finished()), request=abort),
}
