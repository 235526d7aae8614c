"""Which steps a graph can hold, and that its padding changes nothing."""

import pytest
from hypothesis import given
from hypothesis import strategies as st

from stateline.protocol.worker_messages import PrefillChunk, SchedulerOutput
from stateline.worker.cuda_graphs import decode_shapes, mixed_shapes
from stateline.worker.input_batch import BatchShape, InputBatch
from tests.checkpoints import random_prompts
from tests.engine.parity import ON_GPU, TRITON, assert_matches_oracle, make_llm, scored
from tests.internals import engine_of


@pytest.mark.parametrize(("hidden_size", "most"), [(8192, 512), (4096, 1024)])
@given(
    st.integers(0, 292), st.lists(st.tuples(st.integers(0, 200), st.integers(1, 199)), max_size=8)
)
def test_every_small_step_has_a_graph(hidden_size, most, decoding, places):
    chunks = [PrefillChunk(0, start, [0] * size, True, [], 0) for start, size in places]
    real = InputBatch(SchedulerOutput(decode_rows=list(range(decoding)), chunks=chunks)).shape
    shapes = decode_shapes(300, 1) + mixed_shapes(300, 2048, hidden_size)
    assert any(shape.can_pad(real) for shape in shapes) == (0 < real.tokens <= most)


@pytest.mark.skipif(ON_GPU, reason="there, the suite replays real graphs")
@pytest.mark.parametrize(
    "kind",
    [
        "bamba",
        *(
            pytest.param(it, marks=pytest.mark.slow)
            for it in ("jamba", "kimi_linear", "qwen3_next")
        ),
    ],
)
def test_padding_beside_prompts(checkpoint, kind, monkeypatch):
    def padded(batch, pack=InputBatch.pack):
        tokens, single, multi, scan_chunks = batch.shape
        return pack(batch, BatchShape(tokens + 3, 2 * single, 2 * multi, 2 * scan_chunks))

    monkeypatch.setattr(InputBatch, "pack", padded)
    llm = make_llm(checkpoint(kind), TRITON, max_num_batched_tokens=8)
    results = llm.generate(random_prompts(3, 9), [scored(2), scored(1)], use_tqdm=False)
    assert_matches_oracle(checkpoint(kind), results)


def test_large_batches_are_padded_to_whole_tiles():
    sizes = [shape.tokens for shape in decode_shapes(800, 1)]
    assert sizes[:6] == [1, 2, 4, 8, 16, 24]
    assert sizes[-8:] == [288, 320, 352, 384, 512, 640, 768, 800]


@pytest.mark.parametrize(
    ("lengths", "tokens"), [((30, 9), 2), ((30, 9, 5), 4), ((1, 2, 1, 1, 2), 7)]
)
def test_the_last_mlp_sees_the_sampled_tokens_and_up_to_a_power_of_two(checkpoint, lengths, tokens):
    llm, seen = make_llm(checkpoint("llama")), []
    mlp = engine_of(llm).executor.worker.model.decoder.blocks[-1].layer
    compute = mlp.before_projection  # a hook would switch the pruning off
    mlp.before_projection = lambda x, step: seen.append(len(x)) or compute(x, step)
    prompts = random_prompts(*lengths)
    results = llm.generate(prompts, scored(1, prompt_logprobs=None), use_tqdm=False)
    assert seen == [tokens]
    assert_matches_oracle(checkpoint("llama"), results)
