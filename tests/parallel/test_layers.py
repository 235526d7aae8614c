"""Tensor parallelism, layer by layer."""

from dataclasses import replace
from functools import partial

import pytest
import torch

from stateline import InvalidArgumentError, SamplingParams
from stateline.distributed import Group, Ranks
from stateline.layers.weight import weights_of
from stateline.loading.files import ModelFiles
from stateline.models import build_model, tensor_sizes
from tests.checkpoints import NATIVE, edit_config, write_checkpoint
from tests.encoders import write_bart
from tests.engine.parity import make_llm
from tests.families import dense, families, mamba1
from tests.families.delta_net import write_qwen
from tests.internals import engine_of
from tests.minimind import write_minimind
from tests.parallel.comparison import BUDGET, PROMPTS, assert_same_as_whole

bamba, llama, mamba2 = (partial(write_checkpoint, kind) for kind in ("bamba", "llama", "mamba2"))
THREE_GROUPS = partial(mamba2, hidden_size=96, num_heads=12, n_groups=3)
THREE_KEYS = {"linear_num_key_heads": 3, "linear_num_value_heads": 12}

# What the families' checkpoints don't have, with the number of ranks.
VARIANTS = {
    "one norm group": (2, partial(mamba2, n_groups=1)),
    "3 norm groups on 2": (2, THREE_GROUPS),
    "3 norm groups on 4": (4, THREE_GROUPS),
    "2 norm groups and 2 KV heads on 4": (4, bamba),
    "3 KV heads on 2": (
        2,
        partial(llama, hidden_size=96, num_attention_heads=12, num_key_value_heads=3),
    ),
    "biases": (2, partial(bamba, attention_bias=True, mlp_bias=True, mamba_proj_bias=True)),
    "Mamba-1 biases": (2, partial(mamba1.write, "mamba", use_bias=True)),
    "odd vocabulary": (4, partial(llama, vocab_size=259)),
    "odd tied vocabulary": (2, partial(llama, vocab_size=259, tie_word_embeddings=True)),
    "interleaved DeltaNet, 3 keys on 2": (2, partial(write_qwen, "qwen3_next", **THREE_KEYS)),
    "interleaved DeltaNet on 4": (4, partial(write_qwen, "qwen3_next")),
    "DeltaNet, 3 keys on 2": (2, partial(write_qwen, "qwen3_5_moe_text", **THREE_KEYS)),
    "rotary DeltaNet on 4": (4, write_minimind),
    "latent experts": (2, partial(dense.write, "nemotron_h", moe_latent_size=16, mlp_bias=True)),
    "Zamba2 with biases and shared KV": (
        4,
        partial(
            dense.write,
            "zamba2",
            add_bias_linear=True,
            use_shared_attention_adapter=False,
            num_key_value_heads=2,
        ),
    ),
}


def config_of(folder):
    return ModelFiles.open(str(folder)).config


@pytest.mark.parametrize("kind", families())
def test_every_architecture_on_two_ranks(checkpoint, split_llm, kind):
    folder, prompts = checkpoint(kind), families()[kind].prompts(1, 21, 6)
    llm = split_llm(folder, **BUDGET)
    if window := llm.facts.sliding_window:
        prompts += families()[kind].prompts(3 * window + 1)
    assert_same_as_whole(llm, folder, prompts)

    for worker in engine_of(llm).executor.workers:
        weights = weights_of(worker.model.decoder)
        held = sum(weight.data.numel() * weight.data.element_size() for weight in weights)
        assert held == pytest.approx(worker.setup.weight_bytes, rel=0.01)
        # At this size BART's positions, which stay whole, are half of the model.
        positions = sum(
            w.nbytes(torch.float32) for w in weights if "embed_posit" in min(w.segments)
        )
        assert held - positions < 0.62 * (worker.facts.weight_bytes - positions)


@pytest.mark.parametrize("variant", VARIANTS)
def test_awkward_shapes(tmp_path, split_llm, variant):
    ranks, write = VARIANTS[variant]
    folder = write(tmp_path)
    assert_same_as_whole(split_llm(folder, ranks, **BUDGET), folder)


def test_an_odd_vocabulary_in_an_encoder(tmp_path, split_llm, monkeypatch):
    prompts = families()["bart"].prompts(9, 21)
    monkeypatch.setattr("tests.encoders.VOCAB_SIZE", 259)
    folder = write_bart(tmp_path)
    assert_same_as_whole(split_llm(folder, **BUDGET), folder, prompts)


def test_a_rank_may_hold_only_padding(tmp_path, split_llm):
    folder, prompts = llama(tmp_path, vocab_size=17), [{"prompt_token_ids": list(range(17))}]
    assert_same_as_whole(split_llm(folder, 4, **BUDGET), folder, prompts)


@pytest.mark.parametrize("groups", [1, 2])
@pytest.mark.parametrize("option", [{"norm_before_gate": True}, {"rmsnorm": False}])
def test_the_native_formats_norms_from_a_pickle(tmp_path, split_llm, option, groups):
    folder = write_checkpoint(NATIVE, tmp_path, n_groups=groups)
    edit_config(folder, ssm_cfg=config_of(folder)["ssm_cfg"] | option)
    arguments = BUDGET | {"load_format": "dummy" if "rmsnorm" in option else "pt"}
    assert_same_as_whole(split_llm(folder, **arguments), folder, **arguments)


@pytest.mark.parametrize("kind", ["zamba2", "qwen3_next", "granitemoehybrid"])
def test_dummy_weights_are_one_model_at_any_split(checkpoint, split_llm, kind, monkeypatch):
    monkeypatch.setattr("stateline.loading.loader.DUMMY_CHUNK", 1500)
    llm = split_llm(checkpoint(kind), load_format="dummy", **BUDGET)
    assert_same_as_whole(llm, checkpoint(kind), load_format="dummy")


def test_ranks_draw_the_same_random_tokens(checkpoint, split_llm):
    params = SamplingParams(max_tokens=20, temperature=1.5, top_p=0.9, seed=3)
    split, whole = (
        [result.outputs[0].token_ids for result in llm.generate(PROMPTS, params, use_tqdm=False)]
        for llm in (split_llm(checkpoint("bamba")), make_llm(checkpoint("bamba")))
    )
    assert split == whole


def test_the_facts_are_those_of_the_whole_model(checkpoint, split_llm):
    folder = checkpoint("bamba")
    whole = make_llm(folder).facts
    assert replace(split_llm(folder, 4).facts, pages=whole.pages) == whole  # a rank's are smaller


@pytest.mark.parametrize(
    ("changes", "size", "message"),
    [
        ({}, 3, r"the 8 Mamba heads or the 4 attention heads of this Bamba.* are 1, 2, 4;"),
        ({}, 8, r"=8 can't divide the 4 attention heads of this Bamba.* are 1, 2, 4;"),
        ({"intermediate_size": 98}, 4, r"the 98 MLP channels of .* are 1, 2;"),
    ],
)
def test_an_impossible_split_is_refused_with_the_sizes_that_work(
    checkpoint, changes, size, message
):
    config = config_of(checkpoint("bamba"))
    with pytest.raises(InvalidArgumentError, match=message):
        build_model(config, changes, Ranks(Group(0, size)))
    for size in tensor_sizes(build_model(config, changes)):
        build_model(config, changes, Ranks(Group(size - 1, size)))
