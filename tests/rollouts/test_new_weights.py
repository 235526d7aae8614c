"""New weights must give what a new engine would, at the old addresses."""

import pytest
import torch

from stateline import EngineUnavailableError, InvalidArgumentError, ModelLoadError
from stateline.kernels.torch import packed as torch_packed
from stateline.kernels.triton import packed as triton_packed
from tests.checkpoints import edit_config, write_checkpoint
from tests.draft_heads import mtp, with_draft_head
from tests.engine.parity import FAST_PATHS, TRITON, counters, make_llm
from tests.families import families, slow_unless
from tests.internals import evict_to_host, worker_of
from tests.parallel.threads import split_llm
from tests.quantization import packing
from tests.quantization.test_offload import link  # noqa: F401
from tests.rollouts.trainer import (
    addresses,
    answers,
    assert_answers_as,
    direct_model,
    perturbed,
    reload,
    tensors_of,
    transformers_model,
    with_tensors,
)

QUICK = ("qwen3_next", "falcon_h1", "mllama")
KINDS = [pytest.param(kind, marks=slow_unless(kind in QUICK)) for kind in families()]
QUERIES = "model.layers.0.self_attn.q_proj.weight"


def as_transformers_has_them(folder):
    try:
        model = transformers_model(folder)
    except AttributeError:  # transformers lacks the architecture
        return tensors_of(folder).items()
    stored = model.state_dict().keys()
    return [*model.named_parameters(), *(it for it in model.named_buffers() if it[0] in stored)]


@pytest.mark.parametrize("path", FAST_PATHS[:2])
@pytest.mark.parametrize("kind", KINDS)
def test_every_architecture_takes_transformers_tensors_one_by_one(checkpoint, tmp_path, kind, path):
    new, prompts = checkpoint(kind), families()[kind].prompts(37, 6)
    llm = make_llm(old := perturbed(new, tmp_path), path, enable_sleep_mode=True)
    first, before = answers(llm, prompts), addresses(llm)

    llm.sleep(level=2)
    llm.wake_up(["weights"])
    for pair in as_transformers_has_them(new):
        direct_model(llm).load_weights([pair])
    llm.wake_up(["kv_cache"])
    assert_answers_as(llm, new, prompts, path=path)

    reload(llm, weights_path=old)
    assert torch.equal(answers(llm, prompts), first) and addresses(llm) == before


@pytest.mark.parametrize("arguments", [{}, {"quantization": "fp8"}], ids=str)
def test_one_projection_changes_and_those_fused_with_it_stay(checkpoint, tmp_path, arguments):
    tensors = tensors_of(folder := checkpoint("qwen3_next"))
    parts = ("q_proj.weight", "in_proj_ba.weight", "k_norm.weight", "experts.1.up_proj.weight")
    changed = {name: tensor * 1.5 for name, tensor in tensors.items() if name.endswith(parts)}
    llm = make_llm(folder, **arguments)
    direct_model(llm).load_weights(changed)
    assert_answers_as(llm, with_tensors(folder, tmp_path, tensors | changed), **arguments)


def test_nothing_cached_is_reused_though_the_caller_resets_nothing(old, new):
    llm = make_llm(old, kv_offloading_size=8 / 1024)
    answers(llm)
    evict_to_host(llm)
    answers(llm)
    hits = [count for name, count in counters(llm).items() if name.endswith("cache_hits")]
    direct_model(llm).load_weights(tensors_of(new))
    assert_answers_as(llm, new)
    assert hits == [count for name, count in counters(llm).items() if name.endswith("cache_hits")]
    assert any(hits)


@pytest.mark.parametrize(
    ("tensor", "stages", "arguments"),
    [
        (2, 2, {"quantization": "fp8"}),
        pytest.param(2, 1, {"enable_expert_parallel": True}, marks=pytest.mark.slow),
    ],
)
@pytest.mark.parametrize(
    "kind", [pytest.param(kind, marks=slow_unless(kind == "bamba")) for kind in families()]
)
def test_ranks_take_their_shards(checkpoint, tmp_path, kind, tensor, stages, arguments):
    new, prompts = checkpoint(kind), families()[kind].prompts(9)
    llm = split_llm(perturbed(new, tmp_path), tensor, pipeline_parallel_size=stages, **arguments)
    answers(llm, prompts)
    assert reload(llm, weights_iterator=tensors_of(new)) == [None] * tensor * stages
    assert_answers_as(llm, new, prompts, quantization=arguments.get("quantization"))


@pytest.mark.usefixtures("link")
def test_offloaded_matrices_change_on_the_host(checkpoint, tmp_path):
    new = checkpoint("qwen3_next")
    llm = make_llm(perturbed(new, tmp_path), cpu_offload_gb=1, enable_sleep_mode=True)
    before = addresses(llm)
    llm.sleep(level=2)
    llm.wake_up()
    reload(llm, weights_path=new)
    assert_answers_as(llm, new)
    assert addresses(llm) == before


@pytest.fixture
def repacking(monkeypatch):
    """On a CPU too, packed matrices lie as the GPU's kernel wants them between multiplications."""
    linear = torch_packed.linear

    def unpack_and_multiply(x, matrix, *rest):
        tensors = {name: it.clone() for name, it in matrix._asdict().items() if torch.is_tensor(it)}
        triton_packed.undo_repack(matrix := matrix._replace(**tensors))
        return linear(x, matrix, *rest)

    monkeypatch.setattr(torch_packed, "repack", triton_packed.repack)
    monkeypatch.setattr(torch_packed, "undo_repack", triton_packed.undo_repack)
    monkeypatch.setattr(torch_packed, "linear", unpack_and_multiply)


@pytest.mark.usefixtures("repacking")
@pytest.mark.parametrize("path", FAST_PATHS[:2])
@pytest.mark.parametrize(
    "name", [pytest.param(it, marks=slow_unless(it == "gptq")) for it in packing.FORMATS]
)
def test_quantized_checkpoints_are_replaced_in_their_format(old, new, tmp_path, name, path):
    before, _ = packing.write(old, tmp_path / "old", *packing.FORMATS[name])
    after, twin = packing.write(new, tmp_path / "new", *packing.FORMATS[name])
    llm = make_llm(before, path, enable_sleep_mode=True)
    first, held = answers(llm), addresses(llm)

    llm.sleep(level=2)
    llm.wake_up()
    reload(llm, weights_iterator=iter(tensors_of(after).items()))
    assert_answers_as(llm, after if path is TRITON else twin, path=path)
    reload(llm)
    assert torch.equal(answers(llm), first) and addresses(llm) == held


@pytest.mark.usefixtures("repacking")
def test_plain_tensors_are_rounded_to_the_engines_format(old, new, tmp_path):
    packed, _ = packing.write(old, tmp_path / "int8", *packing.FORMATS["compressed int8 zeros"])
    llm = make_llm(packed)
    for pair in tensors_of(new).items():
        direct_model(llm).load_weights([pair])
    assert (answers(llm)[0] - answers(make_llm(new))[0]).abs().max() < 0.05

    ordered, _ = packing.write(old, tmp_path / "ordered", *packing.FORMATS["gptq order"])
    with pytest.raises(ModelLoadError, match="same activation order"):
        reload(make_llm(ordered), weights_path=new)


def test_a_draft_head_changes_if_it_is_sent_and_otherwise_stays(checkpoint, tmp_path):
    plain = checkpoint("qwen3_next")
    new = with_draft_head(plain, tmp_path / "new")
    llm = make_llm(
        perturbed(new, tmp_path / "old"), speculative_config=mtp(), enable_sleep_mode=True
    )
    head = worker_of(llm).model.decoder.draft_head.final_norm.weight
    first = head.data.clone()

    llm.sleep(level=2)
    llm.wake_up()
    reload(llm, weights_path=plain)
    assert torch.equal(head.data, first)
    assert_answers_as(llm, plain)
    reload(llm, weights_path=new)
    assert torch.equal(head.data, tensors_of(new)["mtp.norm.weight"])


def test_a_tied_head_follows_its_embedding_and_cannot_be_untied(tmp_path):
    new = write_checkpoint("llama", tmp_path / "new", tie_word_embeddings=True)
    llm, tensors = make_llm(perturbed(new, tmp_path / "old")), tensors_of(new)
    embedding = tensors["model.embed_tokens.weight"]
    reload(llm, weights_iterator=tensors | {"lm_head.weight": embedding})
    assert_answers_as(llm, new)

    untied = with_tensors(new, tmp_path / "untied", tensors | {"lm_head.weight": -embedding})
    with pytest.raises(ModelLoadError, match="different values"):
        reload(llm, weights_path=edit_config(untied, tie_word_embeddings=False))
    with pytest.raises(ModelLoadError, match="ties its head"):
        reload(llm, weights_iterator=tensors | {"lm_head.weight": -embedding})


def test_a_folders_kv_scales_replace_the_old_ones(new, tmp_path):
    def with_scale(scale):
        scales = {"model.layers.0.self_attn.k_scale": torch.tensor(scale)}
        return with_tensors(new, tmp_path / str(scale), tensors_of(new) | scales)

    llm = make_llm(with_scale(0.001), kv_cache_dtype="fp8")
    reload(llm, weights_path=(folder := with_scale(0.05)))
    assert_answers_as(llm, folder, kv_cache_dtype="fp8")


def test_an_iterators_tensors_may_share_a_buffer(old, new):
    def through_one_buffer():
        buffer = torch.empty(2**15)
        for name, tensor in tensors_of(new).items():
            assert not torch.is_inference_mode_enabled()  # the trainer's code may make parameters
            yield name, buffer[: tensor.numel()].view_as(tensor).copy_(tensor)

    llm = make_llm(old)
    reload(llm, weights_iterator=through_one_buffer())
    assert_answers_as(llm, new)


def test_a_bad_update_is_refused_by_name_and_changes_nothing(checkpoint, old, new, tmp_path):
    llm, good = make_llm(old), tensors_of(new)
    first, queries = answers(llm), good[QUERIES]
    for bad, message in [
        ({QUERIES.replace("q_proj", "query"): queries}, r"no weight '.*query.*Did you mean"),
        ({QUERIES.replace("weight", "lora_A.weight"): queries}, "lora_A.*[Mm]erge"),
        ({QUERIES: queries[:32]}, r"q_proj.weight is \[32, 64\] instead of \[64, 64\]"),
        ({QUERIES: queries.int()}, "q_proj.weight is int32"),
        ({QUERIES: queries.to("meta")}, "holds values"),
        ({QUERIES: queries.numpy()}, "a name and a tensor"),
    ]:
        with pytest.raises(ValueError, match=message):
            reload(llm, weights_iterator=good | bad)
    del good[QUERIES]
    for arguments, message in [
        ({"weights_path": with_tensors(new, tmp_path, good)}, "1 missing: .*q_proj"),
        ({"weights_path": checkpoint("bamba")}, "don't fit"),
        ({"weights_path": "someone/model"}, "must be a folder"),
        ({"weights_iterator": iter(())}, "none of the model's weights"),
        ({"weights_iterator": 3}, "a name and a tensor"),
        ({"weights_iterator": good, "weights_path": new}, "not both"),
        ({"weights_iterator": good, "is_checkpoint_format": False}, "is_checkpoint_format"),
        ({"path": new}, "unexpected keyword argument 'path'"),
    ]:
        with pytest.raises((ModelLoadError, InvalidArgumentError), match=message):
            reload(llm, **arguments)
    torch.testing.assert_close(answers(llm), first)


@pytest.mark.parametrize("error", [KeyboardInterrupt, OSError, None])
def test_after_half_an_update_nothing_is_generated_until_the_rest_comes(old, new, error):
    llm, (*half, next_to_last, last) = make_llm(old), tensors_of(new).items()
    model = direct_model(llm)
    model.load_weights(tensors_of(old))  # a whole update just before doesn't count

    def fail_halfway():
        yield from half
        raise error

    with pytest.raises(error or ModelLoadError):
        if error:
            reload(llm, weights_iterator=fail_halfway())
        for pair in [*half, ("unknown", last[1])]:
            model.load_weights([pair])
    for pair in next_to_last, last:
        with pytest.raises(EngineUnavailableError, match=f"failed halfway.*{pair[0]}"):
            answers(llm)
        model.load_weights([pair])
    assert_answers_as(llm, new)
