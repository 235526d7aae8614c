"""FP8 KV and the int8 state, through `LLM`."""

import shutil
from functools import partial

import pytest
import torch
from safetensors.torch import load_file, save_file

from stateline.errors import InvalidArgumentError, ModelLoadError
from tests.checkpoints import edit_config, random_prompts, with_every_expert
from tests.engine.parity import (
    FAST_PATHS,
    assert_matches,
    assert_matches_oracle,
    draft_model,
    make_llm,
    scored,
)
from tests.families import families
from tests.internals import workers_of
from tests.parallel.threads import split_llm

FP8, INT8 = {"kv_cache_dtype": "fp8"}, {"mamba_ssm_cache_dtype": "int8"}
ROUNDING = torch.bfloat16  # 8-bit memory is held to the bounds of this dtype
LAYER = "model.layers.0.self_attn"


def generate(llm, prompts=None):
    return llm.generate(prompts or random_prompts(21), scored(4), use_tqdm=False)


def edited(folder, copy, edit):
    shutil.copytree(folder, copy)
    tensors = load_file(copy / "model.safetensors")
    save_file(tensors | edit(tensors), copy / "model.safetensors", {"format": "pt"})
    return copy


def with_scales(folder, copy, scales, layer=LAYER):
    named = {f"{layer}.{name}": torch.tensor(scale) for name, scale in scales.items()}
    return edited(folder, copy, lambda _: named)


def scales_in_use(llm, kind="kv"):
    """On each rank, all the key scales and value scales that the first layer has stored."""
    found = []
    for worker in workers_of(llm):
        scales = next(iter(getattr(worker.runner.forward.arena, kind).values())).scales
        found.append([set(each[each.isfinite()].tolist()) for each in scales.unbind(-1)])
    return found


@pytest.mark.parametrize("path", FAST_PATHS)
@pytest.mark.parametrize("kind", ["bamba", "qwen3_5", "bart", "mllama"])
def test_8_bit_memory_stays_near_transformers(checkpoint, kind, path):
    family, folder = families()[kind], checkpoint(kind)
    llm = make_llm(folder, path, **FP8, **INT8)
    prompts = family.prompts(140, 9)
    for prompt, result in zip(prompts, llm.generate(prompts, scored(12)), strict=True):
        assert_matches(partial(family.oracle, folder, prompt), result, ROUNDING)


@pytest.mark.slow
@pytest.mark.parametrize("path", FAST_PATHS)
@pytest.mark.parametrize("kind", ["olmo_hybrid", "kimi_linear"])
def test_other_delta_rules_and_latents_stay_near_it_too(checkpoint, tmp_path, kind, path):
    folder = with_every_expert(checkpoint(kind), tmp_path)
    llm = make_llm(folder, path, **FP8, **INT8)
    for result in llm.generate(random_prompts(140, 9), scored(12)):
        assert_matches(partial(families()[kind].oracle, folder, {}), result, ROUNDING)


def test_the_facts_count_the_smaller_memory(checkpoint):
    plain = make_llm(checkpoint("bamba"), dtype="bfloat16").facts
    narrow = make_llm(
        checkpoint("bamba"), dtype="bfloat16", kv_cache_dtype="fp8_e4m3", **INT8
    ).facts
    assert (narrow.kv_cache_dtype, narrow.state_dtype) == ("fp8", "int8")
    assert narrow.state_bytes == plain.state_bytes // 2
    assert narrow.kv_bytes_per_token == plain.kv_bytes_per_token // 2 + 2 * 4  # two heads' scales


@pytest.mark.parametrize("gain", [2.0**-16, 2.0**12])
def test_keys_and_values_of_any_size_are_neither_flushed_nor_clipped(checkpoint, tmp_path, gain):
    def rescale(tensors):
        gains = {"q": 1 / gain, "k": gain, "v": gain, "o": 1 / gain}
        names = {f"{LAYER}.{part}_proj.weight": by for part, by in gains.items()}
        return {name: tensors[name] * by for name, by in names.items()}

    folders = checkpoint("llama"), edited(checkpoint("llama"), tmp_path / "rescaled", rescale)
    usual, rescaled = (generate(make_llm(folder, **FP8))[0] for folder in folders)
    assert rescaled.prompt_logprobs == usual.prompt_logprobs


@pytest.mark.parametrize(
    ("scales", "used"),
    [
        ({"k_proj.k_scale": 0.25, "v_proj.v_scale": 0.5}, [0.25, 0.5]),
        ({"k_scale": [0.25], "v_scale": [[[0.125]], [[0.5]]]}, [0.25, 0.5]),
        ({"attn.k_scale": 0.25, "attn.v_scale": 0.5}, [0.25, 0.5]),
        ({"kv_scale": 0.25}, [0.25, 0.25]),
    ],
    ids=["modelopt", "compressed-tensors", "vllm", "autofp8"],
)
def test_a_checkpoints_scales_are_used(checkpoint, tmp_path, scales, used):
    llm = make_llm(with_scales(checkpoint("llama"), tmp_path / "scaled", scales), **FP8)
    assert_matches_oracle(checkpoint("llama"), generate(llm), ROUNDING)
    assert scales_in_use(llm) == [[{scale} for scale in used]]


@pytest.mark.parametrize(
    "groups", [{}, {"group_0": {"targets": [LAYER], "weights": None, "format": "dense"}}]
)
def test_a_checkpoint_that_quantizes_only_its_kv(checkpoint, tmp_path, caplog, groups):
    """The configs and the tensors are as compressed-tensors 0.21 writes them."""
    scales = {"k_scale": [0.25], "v_scale": [0.5], "q_scale": [1.0], "k_zero_point": [0.0]}
    config = {"quant_method": "compressed-tensors", "format": "dense", "config_groups": groups}
    config["kv_cache_scheme"] = {"type": "float", "num_bits": 8, "strategy": "tensor"}
    folder = with_scales(checkpoint("llama"), tmp_path / "scaled", scales)
    generate(llm := make_llm(edit_config(folder, quantization_config=config), **FP8))
    assert scales_in_use(llm) == [[{0.25}, {0.5}]]
    with caplog.at_level("INFO", "stateline"):
        assert_matches_oracle(checkpoint("llama"), generate(make_llm(folder, quantization="fp8")))
    assert "To use them, pass kv_cache_dtype='fp8'" in caplog.text
    assert "quantization='fp8' has no effect" in caplog.text


def test_every_rank_uses_a_stored_scale_and_computes_a_missing_one(checkpoint, tmp_path):
    folder = with_scales(
        checkpoint("llama"), tmp_path / "scaled", {"k_scale": 0.5, "v_scale": -1.0}
    )
    generate(llm := split_llm(folder, 2, **FP8))
    assert [(keys, len(values) > 9) for keys, values in scales_in_use(llm)] == [({0.5}, True)] * 2


def test_cross_attention_uses_its_own_scales(checkpoint, tmp_path):
    scales, layer = {"k_scale": 0.25, "v_scale": 0.5}, "model.decoder.layers.0.encoder_attn"
    llm = make_llm(with_scales(checkpoint("bart"), tmp_path / "scaled", scales, layer), **FP8)
    llm.generate(families()["bart"].prompts(9), scored(1), use_tqdm=False)
    ((keys, values),) = scales_in_use(llm, "cross")
    assert 0.25 in keys - values and 0.5 in values - keys  # the pages also hold other memory


def test_an_outlier_saturates(checkpoint, tmp_path):
    folder = with_scales(checkpoint("llama"), tmp_path / "scaled", {"kv_scale": 1e-4})
    (result,) = generate(make_llm(folder, **FP8))
    assert result.outputs[0].finish_reason == "length"
    assert torch.tensor(result.outputs[0].cumulative_logprob).isfinite()


def test_a_broken_scale_is_refused_only_where_it_would_be_used(checkpoint, tmp_path):
    folder = with_scales(checkpoint("llama"), tmp_path / "scaled", {"k_scale": torch.nan})
    with pytest.raises(ModelLoadError, match=r"k_scale is not a finite.*kv_cache_dtype='auto'"):
        make_llm(folder, **FP8)
    assert_matches_oracle(checkpoint("llama"), generate(make_llm(folder)))


def test_a_dtype_that_a_layer_cannot_use_is_refused(checkpoint, tmp_path):
    drafted = {"speculative_config": draft_model(checkpoint("mamba"))}
    for kind, arguments in (("jamba", {}), ("bamba", drafted)):
        with pytest.raises(InvalidArgumentError, match=r"Mamba-1\. Use 'float16'"):
            make_llm(checkpoint(kind), **INT8, **arguments)
    odd = edit_config(shutil.copytree(checkpoint("bart"), tmp_path / "odd"), d_model=60)
    with pytest.raises(InvalidArgumentError, match=r"even head size, not 15\. Use 'auto'"):
        make_llm(odd, **FP8)
