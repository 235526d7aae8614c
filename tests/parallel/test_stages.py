"""Pipeline parallelism: how a model and its memory are cut into stages."""

import shutil
from dataclasses import replace
from itertools import combinations, pairwise
from math import prod

import pytest
import torch
from hypothesis import given, settings
from hypothesis import strategies as st
from safetensors.torch import load_file, save_file

from stateline import InvalidArgumentError, ModelLoadError, NotEnoughMemoryError
from stateline.cache.layout import ALIGNMENT, lay_out, lay_out_stages
from stateline.cache.specs import FOLDED, CrossSpec, KVSpec, TileSpec
from stateline.config.engine import EngineConfig, SpeculativeConfig
from stateline.distributed import Group, Ranks
from stateline.layers.weight import weights_of
from stateline.loading import loader as loading
from stateline.loading.files import ModelFiles
from stateline.loading.tensor_files import list_tensors
from stateline.models import build_model, most_stages
from stateline.worker.worker import Worker
from tests.families import COVERING, families, slow_unless
from tests.parallel.comparison import BUDGET, assert_same_as_whole
from tests.parallel.threads import on_ranks

ITEMSIZES = {"model": 2, "state": 4, "float32": 4, "int32": 4}


def files_of(folder):
    return ModelFiles.open(str(folder))


def stages_of(config, count):
    return [build_model(config, {}, Ranks(pipeline=Group(rank, count))) for rank in range(count)]


def bytes_of(weights):
    return sum(weight.nbytes(torch.bfloat16) for weight in set(weights))


def start(folder, tensor, stages, **settings):
    config = EngineConfig(str(folder), device="cpu", max_num_seqs=8, **settings)
    return on_ranks(lambda ranks: Worker(config, files_of(folder), ranks), tensor, stages)


@pytest.mark.parametrize(
    "kind", [pytest.param(kind, marks=slow_unless(kind in COVERING)) for kind in families()]
)
def test_every_architecture_with_a_cut_after_every_block(checkpoint, split_llm, kind):
    folder, prompts = checkpoint(kind), families()[kind].prompts(1, 21, 6)
    count = most_stages(build_model(files_of(folder).config, {}))
    llm = split_llm(folder, 1, pipeline_parallel_size=count, **BUDGET)
    assert_same_as_whole(llm, folder, prompts)


def test_a_float32_residual_crosses_unrounded(checkpoint, split_llm):
    folder, arguments = checkpoint("mamba2"), BUDGET | {"dtype": "bfloat16"}
    llm = split_llm(folder, 1, pipeline_parallel_size=2, **arguments)
    assert_same_as_whole(llm, folder, **arguments)


def test_dummy_weights_are_one_model_in_any_stages(checkpoint, split_llm):
    folder, arguments = checkpoint("zamba2"), BUDGET | {"load_format": "dummy"}
    llm = split_llm(folder, 1, pipeline_parallel_size=3, **arguments)
    assert_same_as_whole(llm, folder, **arguments)


@pytest.mark.parametrize(("kind", "tensors"), [("bamba", 2), ("zamba2", 3)])
def test_the_embeddings_cross_only_if_a_block_reads_them(checkpoint, kind, tensors):
    decoder = stages_of(files_of(checkpoint(kind)).config, 2)[1].decoder
    decoder.embedding.data = torch.empty(0, 64)
    assert len(decoder.empty_intermediates(5)) == tensors


@pytest.mark.parametrize("kind", ["jamba", "zamba2", "mllama", "bart"])
def test_no_other_cuts_leave_less_on_the_fullest_stage(checkpoint, kind):
    config = files_of(checkpoint(kind)).config
    whole = build_model(config, {}).decoder
    count = len(whole.blocks)

    def load(start, end):
        parts = [*whole.blocks[start:end]]
        parts += [whole.embedding, whole.encoder] * (start == 0)
        parts += [whole.final_norm, whole.head, whole.logit_bias] * (end == count)
        return bytes_of(weight for part in filter(None, parts) for weight in weights_of(part))

    best = min(
        max(load(*ends) for ends in pairwise([0, *cuts, count]))
        for cuts in combinations(range(1, count), 2)
    )
    assert max(bytes_of(weights_of(stage.decoder)) for stage in stages_of(config, 3)) == best


def test_each_tensor_is_read_by_one_stage(checkpoint, monkeypatch):
    files, read = files_of(checkpoint("mllama")), []

    def noting(tensor):
        return replace(tensor, read=lambda: read.append(tensor.name) or tensor.read())

    stored = list(map(noting, list_tensors(files.folder / "model.safetensors")))
    monkeypatch.setattr(loading, "read_checkpoint", lambda *_: stored)
    # Every stage looks for damage, in one value of the embedding, the head and the last tensor.
    monkeypatch.setattr(loading.zeros, "check_ends_of_files", lambda *_: None)
    for stage in stages_of(files.config, 3):
        loading.load_weights(stage, files, "auto", torch.device("cpu"), torch.float32)
    assert sorted(read) == sorted(load_file(files.folder / "model.safetensors"))


def test_every_stage_finds_a_fault_in_anothers_tensors(checkpoint, tmp_path):
    tensors = load_file(checkpoint("llama") / "model.safetensors")
    del tensors["model.layers.1.mlp.up_proj.weight"]
    save_file(tensors, tmp_path / "model.safetensors")
    shutil.copy(checkpoint("llama") / "config.json", tmp_path)
    files = files_of(tmp_path)
    for stage in stages_of(files.config, 2):
        with pytest.raises(
            ModelLoadError, match=r"\(1 missing: model.layers.1.mlp.up_proj.weight\)"
        ):
            loading.load_weights(stage, files, "auto", torch.device("cpu"), torch.float32)


def test_too_many_stages_are_refused(checkpoint):
    with pytest.raises(InvalidArgumentError, match=r"=5 is more than the 4 blocks.*1 to 4 work"):
        stages_of(files_of(checkpoint("llama")).config, 5)


sizes = st.integers(1, 40)
specs = st.one_of(
    st.builds(KVSpec, st.integers(1, 4), sizes),
    st.builds(CrossSpec, st.integers(1, 4), sizes),
    st.builds(
        TileSpec, sizes, st.tuples(sizes, sizes), st.sampled_from([*ITEMSIZES]), st.integers(0, 2)
    ),
)


@settings(max_examples=60)
@given(st.lists(st.lists(specs, max_size=4), min_size=2, max_size=4).filter(any), st.integers(0, 3))
def test_stages_agree_on_pages_and_keep_their_parts_apart(stages, drafts):
    layouts = lay_out_stages(stages, ITEMSIZES, drafts)
    whole = lay_out([spec for stage in stages for spec in stage], ITEMSIZES, drafts)
    assert len({(it.page_tokens, it.state_pages, it.cross_page_tokens) for it in layouts}) == 1
    for stage, layout in zip(stages, layouts, strict=True):
        assert {*layout.kv_offsets, *layout.cross_offsets, *layout.tiles} - {FOLDED} == set(stage)
        assert (FOLDED in layout.tiles) == any(isinstance(spec, TileSpec) for spec in stage)
        assert 0 < layout.page_bytes <= whole.page_bytes and layout.page_bytes % ALIGNMENT == 0
        assert_apart(kv_extents(layout.kv_offsets, layout.page_tokens), layout.page_bytes, 1)
        cross = kv_extents(layout.cross_offsets, layout.cross_page_tokens)
        assert_apart(cross, layout.page_bytes, 1)
        assert_apart(tile_extents(layout), layout.page_bytes, layout.state_pages)


def kv_extents(offsets, tokens):
    return [(0, at, at + 4 * tokens * spec.heads * spec.head_size) for spec, at in offsets.items()]


def tile_extents(layout):
    for spec, place in layout.tiles.items():
        size = prod(spec.shape_with(layout.drafts)) * ITEMSIZES[spec.precision]
        for tile in range(spec.count):
            page, slot = divmod(place.first_slot + tile, place.per_page)
            yield page, slot * place.stride_bytes, slot * place.stride_bytes + size


def assert_apart(extents, page_bytes, pages):
    """Each extent is a page, and the bounds of some bytes in it."""
    extents = sorted(extents)
    assert all(page < pages and end <= page_bytes for page, _, end in extents)
    assert all((one[0], one[2]) <= other[:2] for one, other in pairwise(extents))


def test_half_of_a_model_takes_pages_of_half_the_size():
    config = {"architectures": ["Mamba2ForCausalLM"]}  # Codestral's sizes
    (whole,) = lay_out_stages(build_model(config, {}).memory_by_stage(), ITEMSIZES)
    for half in lay_out_stages(stages_of(config, 2)[0].memory_by_stage(), ITEMSIZES):
        assert half.page_bytes * half.state_pages < 0.51 * whole.page_bytes * whole.state_pages


@pytest.mark.parametrize("arena_bytes", [None, 200_000])
def test_workers_agree_on_pages_and_limits(checkpoint, arena_bytes):
    workers = start(checkpoint("bamba"), 2, 3, kv_cache_memory_bytes=arena_bytes)
    assert len({worker.layout.page_bytes for worker in workers}) > 1
    assert not all(worker.layout.kv_offsets for worker in workers)
    assert len({(worker.pages, worker.facts) for worker in workers}) == 1
    assert workers[0].setup.weight_bytes_by_rank == [
        worker.setup.weight_bytes for worker in workers
    ]
    if arena_bytes:
        assert workers[0].pages == min(arena_bytes // w.layout.page_bytes for w in workers)
        assert workers[0].facts.max_model_len < 2048


def test_workers_agree_on_a_dtype_that_depends_on_free_memory(checkpoint, monkeypatch):
    free = iter([0, 2**30])
    monkeypatch.setattr("stateline.worker.startup.device.cpu_multiplies", lambda dtype: False)
    monkeypatch.setattr(
        "stateline.worker.startup.device.free_bytes", lambda device: next(free, 2**30)
    )
    workers = start(checkpoint("llama"), 2, 1, hf_overrides={"dtype": "bfloat16"})
    assert [worker.facts.dtype for worker in workers] == ["bfloat16"] * 2


def test_all_workers_refuse_if_one_lacks_room(checkpoint):
    folder = checkpoint("llama")
    config = EngineConfig(
        str(folder), device="cpu", max_model_len=2048, kv_cache_memory_bytes=2**17
    )

    def refuse(ranks):
        with pytest.raises(NotEnoughMemoryError, match="Lower max_model_len to 512"):
            Worker(config, files_of(folder), ranks)

    on_ranks(refuse, stages=4)  # two of which have no KV


def test_a_draft_model_is_whole_on_each_rank_of_the_first_stage(checkpoint):
    speculation = SpeculativeConfig(2, str(checkpoint("mamba2")))
    workers = start(checkpoint("llama"), 2, 2, speculative_config=speculation)
    assert [bool(worker.setup.draft) for worker in workers] == [True, True, False, False]
    assert [bool(worker.layout.tiles) for worker in workers] == [True, True, False, False]
    assert len({worker.layout.state_pages for worker in workers}) == 1
    draft = workers[1].setup.draft.model
    assert all(w.shape == w.whole_shape for w in weights_of(draft.decoder))
