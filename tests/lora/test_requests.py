"""Adapters as users name, replace and spoil them."""

import json
import shutil
from dataclasses import replace

import pytest
import torch
from safetensors.torch import load_file, save_file

from stateline import InvalidArgumentError
from stateline.lora.request import LoRARequest
from tests.checkpoints import random_prompts
from tests.engine.parity import assert_matches_oracle, make_llm, scored
from tests.internals import record_steps
from tests.loading.test_hub import NAME, snapshot  # noqa: F401

KIND = "qwen3_next"
(PROMPT,) = random_prompts(20)
OUT = "base_model.model.model.layers.1.self_attn.o_proj"
A, B = f"{OUT}.lora_A.weight", f"{OUT}.lora_B.weight"


@pytest.fixture(scope="module")
def llm(checkpoint):
    return make_llm(checkpoint(KIND), enable_lora=True)


@pytest.fixture
def folder(tuned, tmp_path):
    """A copy of an adapter, which the test may change."""
    return shutil.copytree(tuned(KIND).request.lora_path, tmp_path / "adapter")


def generate(llm, folder, **options):
    request = LoRARequest("mine", 1, folder, **options)
    params = scored(2, prompt_logprobs=None)
    return llm.generate(PROMPT, params, use_tqdm=False, lora_request=request)[0]


def change_config(folder, **changes):
    path = folder / "adapter_config.json"
    path.write_text(json.dumps(json.loads(path.read_text()) | changes))


def change_tensors(folder, change):
    path = folder / "adapter_model.safetensors"
    tensors = {name: tensor.clone() for name, tensor in load_file(path).items()}
    changed = change(tensors).items()
    save_file({name: tensor.contiguous() for name, tensor in changed if tensor is not None}, path)


def logprobs(result):
    return [entry.logprob for entry in result.outputs[0].logprobs[0].values()]


def test_an_adapter_that_is_replaced_never_hits_the_old_ones_state(llm, tuned, folder):
    llm.reset_prefix_cache()
    first, again = generate(llm, folder), generate(llm, folder)
    shutil.copytree(tuned(KIND, "uneven").request.lora_path, folder, dirs_exist_ok=True)
    replaced = generate(llm, folder)
    change_config(folder, lora_alpha=1)
    rescaled = generate(llm, folder)
    assert again.num_cached_tokens and not (
        replaced.num_cached_tokens or rescaled.num_cached_tokens
    )
    assert_matches_oracle(tuned(KIND).merged, [first, again])
    assert_matches_oracle(tuned(KIND, "uneven").merged, [replaced])
    assert logprobs(rescaled) != logprobs(replaced)


def test_the_same_content_under_another_name_shares_its_slot_and_its_prefixes(llm, tuned, folder):
    generate(llm, tuned(KIND).request.lora_path)
    steps = record_steps(llm)
    assert generate(llm, folder, load_inplace=True).num_cached_tokens
    assert [new.adapter for step in steps for new in step.new_sequences] == [None]


def test_a_cached_adapter_outlives_its_folder_but_not_the_cache(checkpoint, tuned, folder):
    llm = make_llm(checkpoint(KIND), enable_lora=True, max_cpu_loras=1)
    generate(llm, folder)
    shutil.rmtree(folder)
    assert_matches_oracle(tuned(KIND).merged, [generate(llm, folder)])
    generate(llm, tuned(KIND, "uneven").request.lora_path)
    with pytest.raises(InvalidArgumentError, match="neither a folder"):
        generate(llm, folder)


def test_an_adapter_may_have_a_hub_name(checkpoint, tuned, folder, snapshot, tmp_path):  # noqa: F811
    shutil.copytree(folder, snapshot, dirs_exist_ok=True)
    llm = make_llm(checkpoint(KIND), enable_lora=True, download_dir=tmp_path)
    assert_matches_oracle(tuned(KIND).merged, [generate(llm, NAME)])


@pytest.mark.parametrize("dtype", [torch.bfloat16, torch.float16], ids=str)
def test_16_bit_factors_are_read_exactly(llm, folder, dtype):
    change_tensors(folder, lambda tensors: {name: it.to(dtype) for name, it in tensors.items()})
    narrow = generate(llm, folder)
    change_tensors(folder, lambda tensors: {name: it.float() for name, it in tensors.items()})
    assert logprobs(generate(llm, folder)) == logprobs(narrow)


def test_other_spellings_of_the_files_give_the_same_result(llm, tuned, folder):
    def respell(name):
        return name.removeprefix("base_model.model.").replace(".weight", ".default.weight")

    change_tensors(folder, lambda tensors: {respell(name): it for name, it in tensors.items()})
    change_config(folder, an_option_of_the_future=None, lora_alpha=6.0)
    config = folder / "adapter_config.json"
    config.write_text(config.read_text().replace(", ", ",\r\n"), encoding="utf-8-sig")
    assert_matches_oracle(tuned(KIND).merged, [generate(llm, folder)])


def spoil_config(**changes):
    return lambda folder: change_config(folder, **changes)


def spoil_tensors(changes):
    return lambda folder: change_tensors(folder, lambda tensors: tensors | changes)


def raise_the_rank(folder):
    spoil_tensors({A: torch.ones(17, 128), B: torch.ones(64, 17)})(folder)
    change_config(folder, rank_pattern={"o_proj": 17})


def write(name, content):
    return lambda folder: (folder / name).write_bytes(content)


def save_as_a_pickle(folder):
    (folder / "adapter_model.safetensors").rename(folder / "adapter_model.bin")


SPOILT = {
    "use_dora=True isn't": spoil_config(use_dora=True),
    "bias='all'": spoil_config(bias="all"),
    "lora_bias": spoil_config(lora_bias=True),
    "modules_to_save": spoil_config(modules_to_save=["lm_head"]),
    "init_lora_weights='pissa'": spoil_config(init_lora_weights="pissa"),
    "alora_invocation_tokens": spoil_config(alora_invocation_tokens=[1]),
    "layer_replication": spoil_config(layer_replication=[[0, 2]]),
    "peft_type='IA3'": spoil_config(peft_type="IA3", feedforward_modules=["down_proj"]),
    "use_something_new": spoil_config(use_something_new=True),
    "r must be an integer": spoil_config(r="4"),
    "lora_alpha must be a number": spoil_config(lora_alpha=None),
    "rank_pattern is no regular": spoil_config(rank_pattern={"(": 4}),
    "alpha_pattern is no regular": spoil_config(alpha_pattern={"a{99999999999}": 4}),
    "with a rank of 5": spoil_config(r=5),
    "o_proj has a rank of 17, and the limit is 16. Raise max_lora_rank": raise_the_rank,
    r"o_proj has factors of \[4, 96\].*another model": spoil_tensors({A: torch.ones(4, 96)}),
    "no projection model.layers.9.*another model": spoil_tensors(
        {name.replace(".1.", ".9."): torch.ones(4, 4) for name in (A, B)}
    ),
    "no projection lm_head": spoil_tensors(
        {f"lm_head.lora_{it}.weight": torch.ones(4, 4) for it in "AB"}
    ),
    "lora_magnitude_vector is not": spoil_tensors({f"{OUT}.lora_magnitude_vector": torch.ones(64)}),
    "lora_embedding_A is not": spoil_tensors({"embed_tokens.lora_embedding_A": torch.ones(4, 256)}),
    "o_proj has a lora_A, but not its partner": spoil_tensors({B: None}),
    "lora_B.weight holds a NaN": spoil_tensors({B: torch.full((64, 4), torch.nan)}),
    "lora_A.weight holds a NaN": spoil_tensors({A: torch.full((4, 128), torch.inf).bfloat16()}),
    "dtype of .*lora_B": spoil_tensors({B: torch.ones(64, 4, dtype=torch.int8)}),
    "no tensors": lambda folder: change_tensors(folder, lambda tensors: {}),
    "truncated": write("adapter_model.safetensors", b"\x10\0\0\0\0\0\0\0{"),
    "Git LFS": write("adapter_model.safetensors", b"version https://git-lfs"),
    "not valid JSON": write("adapter_config.json", b"{"),
    "has no adapter_config.json": lambda folder: (folder / "adapter_config.json").unlink(),
    "adapter_model.bin, isn't read": save_as_a_pickle,
}


@pytest.mark.parametrize("cause", SPOILT)
def test_a_bad_adapter_is_refused_by_name(llm, folder, cause):
    SPOILT[cause](folder)
    with pytest.raises(InvalidArgumentError, match=f"The adapter 'mine' can't be used.*{cause}"):
        generate(llm, folder)


def test_other_requests_go_on_after_a_refusal(llm, tuned, folder):
    good = tuned(KIND).request
    change_config(folder, use_dora=True)
    for wrong, cause in [
        ([good, replace(good, lora_path=folder)], "use_dora"),
        ([good], "2 prompts and 1 in lora_request"),
        ("mine", "a LoRARequest"),
        (replace(good, lora_path="~no-such-user/adapter"), "neither a folder"),
    ]:
        with pytest.raises(InvalidArgumentError, match=cause):
            llm.generate([PROMPT] * 2, use_tqdm=False, lora_request=wrong)
    assert_matches_oracle(tuned(KIND).merged, [generate(llm, good.lora_path)])


@pytest.mark.parametrize(
    ("arguments", "cause"),
    [
        ({"enable_lora": False}, "Start the engine with enable_lora"),
        ({"lora_target_modules": ["qkv_proj"]}, "which lora_target_modules leaves out"),
        ({"lora_target_modules": ["q_prj"]}, "lists 'q_prj', but .* experts, "),
        ({"max_expert_lora_rank": 2}, "experts.* limit is 2.*max_expert_lora_rank"),
        ({"max_expert_lora_rank": 32}, "max_expert_lora_rank must be at most 16"),
        ({"max_loras": 3, "max_cpu_loras": 2}, "max_cpu_loras must be at least 3"),
        ({"max_lora_rank": 513}, "at most 512"),
    ],
)
def test_the_engines_limits_are_named(checkpoint, tuned, arguments, cause):
    with pytest.raises(InvalidArgumentError, match=cause):
        llm = make_llm(checkpoint(KIND), **{"enable_lora": True, **arguments})
        generate(llm, tuned(KIND).request.lora_path)
