"""Every architecture, with adapters that `peft` saved, against the models that it merged."""

from functools import partial
from itertools import cycle, islice, product

import pytest
import torch

from tests import as_on_hopper
from tests.engine.parity import FAST_PATHS, TORCH, TRITON, assert_matches, make_llm, scored
from tests.families import families, slow_unless
from tests.lora.adapters import Tuned, load_model
from tests.lora.conftest import RECIPES
from tests.parallel.threads import split_llm

KINDS = [pytest.param(kind, marks=slow_unless(kind == "qwen3_next")) for kind in families()]
LORA = {"enable_lora": True, "max_loras": 2}
SPLITS = {
    "tensor": {"tensor": 2},
    "pipeline": {"tensor": 1, "pipeline_parallel_size": 2},
    "experts": {"tensor": 2, "enable_expert_parallel": True},
}


def check_batch(llm, kind, adapters, prompts, params):
    adapters = list(islice(cycle(adapters), len(prompts)))
    requests = [adapter.request for adapter in adapters]
    results = llm.generate(prompts, params, use_tqdm=False, lora_request=requests)
    for adapter, prompt, result in zip(adapters, prompts, results, strict=True):
        assert result.lora_request is adapter.request
        assert_matches(partial(families()[kind].oracle, adapter.merged, prompt), result)
    return results


@pytest.fixture
def adapters(kind, checkpoint, tuned):
    """The base, and one more adapter than there are slots."""
    return [*(tuned(kind, recipe) for recipe in RECIPES), Tuned(None, checkpoint(kind))]


@pytest.mark.parametrize("path", FAST_PATHS)
@pytest.mark.parametrize("kind", KINDS)
def test_a_mixed_batch_matches_the_merged_models_cold_and_with_reuse(
    kind, path, checkpoint, adapters
):
    llm = make_llm(checkpoint(kind), path, **LORA)
    _, long, short = families()[kind].prompts(1, 40, 3)
    cold = check_batch(llm, kind, adapters, [long] * 4 + [short] * 4, scored(3))
    assert not any(result.num_cached_tokens for result in cold)
    warm = check_batch(llm, kind, adapters, [long] * 4, scored(3, prompt_logprobs=None))
    assert all(result.num_cached_tokens for result in warm)


@pytest.mark.slow
@pytest.mark.parametrize(
    ("kind", "split"),
    [
        *product(families(), ["tensor", "pipeline"]),
        *product(["nemotron_h", "qwen3_next"], ["experts"]),
    ],
)
def test_ranks_hold_their_shards_of_an_adapter(kind, split, checkpoint, adapters):
    llm = split_llm(checkpoint(kind), **SPLITS[split], **LORA)
    check_batch(llm, kind, adapters, families()[kind].prompts(9, 20, 5, 7), scored(3))


@pytest.mark.slow
@pytest.mark.parametrize(
    "kind", ["bamba", "bart", "kimi_linear", "nemotron_h", "qwen3_next", "zamba2"]
)
def test_the_triton_kernels_serve_a_whole_model(kind, checkpoint, adapters):
    llm = make_llm(checkpoint(kind), TRITON, **LORA, max_num_batched_tokens=32)
    prompts, params = families()[kind].prompts(5, 9, 3, 4), scored(2, prompt_logprobs=None)
    check_batch(llm, kind, adapters, prompts, params)


@pytest.mark.parametrize("kind", ["qwen3_next"])
def test_no_fused_kernel_drops_an_adapter(kind, checkpoint, adapters, monkeypatch):
    as_on_hopper.fuse(monkeypatch)
    llm, params = make_llm(checkpoint(kind), **LORA), scored(3, prompt_logprobs=None)
    check_batch(llm, kind, adapters, families()[kind].prompts(2, 3), params)


@pytest.mark.slow
def test_each_use_of_a_shared_block_has_its_own_adapters_as_in_training(checkpoint, tuned):
    """The merged model is the tests' own work here, so PEFT's forward pass judges too."""
    import peft

    from tests.oracle import apply_corrections, forward_logprobs

    adapter, base = tuned("zamba2"), checkpoint("zamba2")
    model = apply_corrections(load_model(base))
    model = peft.PeftModel.from_pretrained(model, adapter.request.lora_path).eval()
    llm = make_llm(base, TORCH, **LORA)
    (result,) = llm.generate([5, 6, 7, 8], scored(4), use_tqdm=False, lora_request=adapter.request)
    with torch.no_grad():
        assert_matches(partial(forward_logprobs, model), result)
