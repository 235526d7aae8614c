"""Qwen3.5's images: bad ones, reuse and drafts."""

from functools import partial
from types import SimpleNamespace

import numpy as np
import pytest
import torch
from PIL import Image
from safetensors.torch import load_file, save_file

from stateline import ContextLengthError, InvalidArgumentError
from stateline.frontend.prompts import Prompt
from stateline.tools.verify.head_check import record_drafts
from stateline.worker.startup.warm_up import warm_up
from tests.checkpoints import random_prompts
from tests.draft_heads import PlainHead, assert_drafts_match, mtp, with_draft_head
from tests.encoders import IMAGE, picture
from tests.engine.parity import (
    CPP,
    FAST_PATHS,
    TRITON,
    assert_matches,
    counters,
    draft_model,
    make_llm,
    scored,
)
from tests.internals import engine_of, evict_to_host, record_encodings, worker_of
from tests.parallel.threads import split_llm
from tests.qwen_images import (
    CLOSING,
    OPENING,
    image_oracle,
    image_prompts,
    load_seeing_qwen,
    oracle_inputs,
    with_images,
    write_seeing_qwen,
)

CAT, DOG = picture(24, 16), picture(8, 20, seed=1)  # 24 tokens, and 10
TEXT = random_prompts(40)[0]["prompt_token_ids"]
PARAMS = scored(3, prompt_logprobs=None, logit_bias={IMAGE: -100})
slow = pytest.mark.slow
on_both_paths = pytest.mark.parametrize("path", FAST_PATHS[:2])


@pytest.fixture(scope="module")
def folder(checkpoint):
    return checkpoint("qwen3_5_images")


@pytest.fixture(scope="module")
def llm(folder):
    limit = {"count": 3, "width": 8, "height": 8}  # vLLM's longer form
    return make_llm(folder, max_model_len=64, limit_mm_per_prompt={"image": limit})


def checked(llm, folder, prompt, params=PARAMS):
    (result,) = llm.generate(prompt, params, use_tqdm=False)
    assert_matches(partial(image_oracle, folder, prompt), result)
    return result


# Prompts


def test_a_result_holds_the_expansion_which_may_be_sent_again(llm, folder):
    first = checked(llm, folder, with_images([1, IMAGE, 2, IMAGE], CAT, DOG))
    assert first.prompt_token_ids == [1, *[IMAGE] * 24, 2, *[IMAGE] * 10]
    again = checked(llm, folder, with_images(first.prompt_token_ids, CAT, DOG))
    assert again.prompt_token_ids == first.prompt_token_ids and again.num_cached_tokens
    assert llm.image_token_id == IMAGE


def test_a_prompt_without_placeholders_can_be_given_them(llm):
    """As `stateline generate --image` and `verify` do."""
    prompt = llm._engine.inputs.preprocessor.with_images(Prompt(None, [1]), (CAT, DOG))
    assert prompt.token_ids == [OPENING, IMAGE, CLOSING] * 2 + [1]


@pytest.mark.parametrize(
    ("prompt", "complaint"),
    [
        (with_images([IMAGE, IMAGE], CAT), r"1 image\(s\) and 2 image token\(s\) \(<\|image_pad"),
        (with_images([1], CAT), r"1 image\(s\) and 0 image token"),
        (with_images([IMAGE]), r"0 image\(s\) and 1 image token"),
        (with_images([IMAGE] * 11, DOG), r"1 image\(s\) and 11 image token"),
        (with_images([IMAGE] * 9 + [1, IMAGE], DOG), r"1 image\(s\) and 10 image token"),
        (with_images([IMAGE] * 4, *[DOG] * 4), "limit is 3.*limit_mm_per_prompt"),
        (with_images([IMAGE, IMAGE], CAT, b"junk"), "Prompt 1's image 1 is damaged"),
        (with_images([IMAGE], np.broadcast_to(0, (9000, 9000))), "limit of 80,000,000 pixels"),
        (with_images([IMAGE], picture(201, 1)), "limit of 200 to 1"),
        ({"prompt_token_ids": [1], "multi_modal_data": {"video": CAT}}, "'video'"),
    ],
)
def test_a_bad_prompt_is_refused(llm, prompt, complaint):
    with pytest.raises(InvalidArgumentError, match=complaint):
        llm.generate([with_images([1]), prompt], PARAMS)


def test_an_images_tokens_count_towards_the_length(llm, folder):
    checked(llm, folder, with_images([IMAGE, *TEXT[:39]], CAT))
    with pytest.raises(ContextLengthError, match=r"1 image\(s\) expanded, has 64 tokens"):
        llm.generate(with_images([IMAGE, *TEXT], CAT), PARAMS)


def test_the_longest_prompt_of_a_small_arena_may_be_all_images(folder):
    llm = make_llm(folder, kv_cache_memory_bytes=220_000)
    images, rest = divmod(llm.facts.max_model_len - 1, 25)
    assert 1 < images < llm.facts.max_encoder_inputs
    checked(llm, folder, with_images([IMAGE, 1] * images + TEXT[:rest], *[CAT] * images))


@pytest.mark.parametrize("speculation", [None, pytest.param(mtp(), marks=slow)])
def test_the_warm_up_encodes_every_power_of_two_in_one_page(folder, tmp_path, speculation):
    """A GPU's start-up runs this, and a CPU's doesn't."""
    arguments = {"max_model_len": 20, "max_num_seqs": 2, "max_num_batched_tokens": 8}
    llm = make_llm(with_draft_head(folder, tmp_path), speculative_config=speculation, **arguments)
    setup, lengths = worker_of(llm).setup, []
    setup.model.decoder.encoder.register_forward_hook(lambda *given: lengths.append(len(given[2])))
    with torch.inference_mode():
        warm_up(setup.make_runner(1, setup.requested), setup.requested)
    assert sorted(lengths) == [1, 2, 4, 8, 16, 20]


def test_a_step_runs_eagerly_only_if_it_has_an_images_tokens(folder):
    """A graph's inputs are the packed batch alone, so that must hold M-RoPE's offsets."""
    llm, replayed = make_llm(folder, max_num_batched_tokens=13), []
    forward = worker_of(llm).runner.forward

    def replay(shape, batch, received):
        replayed.append(batch.chunks[0][0].start if batch.chunks else "decode")
        packed = batch.pack(shape)
        return forward._run_packed({}, packed, torch.from_numpy(packed.array), received)

    forward.graphs[1] = [({}, SimpleNamespace(find=lambda batch: batch.shape, replay=replay))]
    checked(llm, folder, with_images([*TEXT[:14], IMAGE, *TEXT[:25]], DOG))
    assert replayed == [0, 26, 39, "decode", "decode"]


# Reuse


@on_both_paths
def test_the_cache_tells_images_apart_and_a_repeated_one_skips_the_tower(folder, path):
    llm = make_llm(folder, path)
    encodings, tokens = record_encodings(llm), [3, IMAGE, *TEXT]
    checked(llm, folder, with_images(tokens, CAT))
    assert checked(llm, folder, with_images(tokens, CAT)).num_cached_tokens > 25
    checked(llm, folder, with_images([4, 5, IMAGE, 6, IMAGE], CAT, CAT))
    assert len(encodings) == 1
    # The same tokens and the same bytes, but other pixels, another shape, or another salt.
    others = [picture(24, 16, seed=2), Image.frombytes("RGB", (16, 24), CAT.tobytes())]
    prompts = [with_images(tokens, other) for other in others]
    for prompt in [*prompts, with_images(tokens, CAT) | {"cache_salt": "mine"}]:
        assert checked(llm, folder, prompt).num_cached_tokens <= 1
    assert len(encodings) == 4


def test_an_image_inside_a_cached_prefix_is_not_encoded_again(folder):
    llm = make_llm(folder)
    encodings, prompt = record_encodings(llm), with_images([IMAGE, *TEXT], CAT)
    checked(llm, folder, prompt)
    cache = engine_of(llm).scheduler.cache
    (key,) = cache.encoder_outputs.children
    cache.invalidate_encoder_output(key)
    checked(llm, folder, prompt)
    assert len(encodings) == 1
    checked(llm, folder, with_images([1, IMAGE], CAT))
    assert len(encodings) == 2


@on_both_paths
def test_features_come_back_from_the_host(folder, path):
    llm = make_llm(folder, path, kv_offloading_size=8 / 1024)
    encodings = record_encodings(llm)
    checked(llm, folder, with_images([1, IMAGE, 2], CAT))
    evict_to_host(llm)
    checked(llm, folder, with_images([3, 4, IMAGE, 5], CAT))
    assert len(encodings) == 1


@on_both_paths
def test_features_are_exact_beside_fp8_kv(tmp_path, path):
    """The one attention layer adds nothing, so FP8 could show only in the features."""
    layers = {"num_hidden_layers": 2, "layer_types": ["linear_attention", "full_attention"]}
    folder = write_seeing_qwen("qwen3_5", tmp_path, **layers)
    tensors = load_file(folder / "model.safetensors")
    tensors["model.language_model.layers.1.self_attn.o_proj.weight"].zero_()
    save_file(tensors, folder / "model.safetensors", {"format": "pt"})
    checked(make_llm(folder, path, kv_cache_dtype="fp8"), folder, *image_prompts(30))


# Speculation


class SeeingHead(PlainHead):
    """As in training, a hidden state keeps its M-RoPE position, and meets the next embedding."""

    def __init__(self, folder, images, prompt_length):
        super().__init__(folder)
        self.folder, self.images, self.prompt_length = folder, images, prompt_length

    def trunk(self, token_ids):
        trunk = load_seeing_qwen(self.folder)[0].model
        inputs = oracle_inputs(self.folder, self.images, token_ids[0].tolist())
        with trunk.language_model.register_forward_pre_hook(self.remember, with_kwargs=True):
            return trunk(**inputs, use_cache=False).last_hidden_state

    def remember(self, _, __, named):
        self.seen = named

    def embed(self, next_ids):
        embedded, known = super().embed(next_ids), self.seen["inputs_embeds"][:, 1:]
        embedded[:, : self.prompt_length - 1] = known[:, : self.prompt_length - 1]
        return embedded

    def run_layer(self, joined):
        known = self.seen["position_ids"][-3:]
        positions = torch.cat((known, known[..., -1:] + torch.arange(1, 9)), dim=2)
        inputs = {"inputs_embeds": joined, "position_ids": positions[..., : joined.shape[1]]}
        return self.layer.base_model.language_model(**inputs, use_cache=False).last_hidden_state


@pytest.mark.parametrize(
    ("path", "ranks"),
    [
        (CPP, {}),
        pytest.param(CPP, {"pipeline_parallel_size": 3}, marks=slow),
        pytest.param(TRITON, {}, marks=pytest.mark.gpu),
    ],
)
def test_drafts_after_images_are_the_plain_heads(folder, tmp_path, path, ranks):
    folder = with_draft_head(folder, tmp_path)
    # One chunk ends inside the first image, and the next with it.
    arguments = {"speculative_config": mtp(), "max_num_batched_tokens": 13}
    llm = (
        split_llm(folder, 1, **ranks, **arguments) if ranks else make_llm(folder, path, **arguments)
    )
    recorded = record_drafts(engine_of(llm))
    for _ in range(2):  # the second is a hit
        prompt = with_images([1, 2, IMAGE, 3, IMAGE, 4], CAT, DOG)
        result = checked(llm, folder, prompt, scored(16, prompt_logprobs=None))
    assert result.num_cached_tokens
    assert_drafts_match(SeeingHead(folder, [CAT, DOG], len(result.prompt_token_ids)), recorded)


@slow
def test_a_dense_model_drafts_for_one_with_experts(checkpoint, folder):
    target = checkpoint("qwen3_5_moe_images")
    llm = make_llm(target, speculative_config=draft_model(folder))
    checked(llm, target, *image_prompts(30), scored(8))
    assert counters(llm)["spec_decode_num_draft_tokens"]
