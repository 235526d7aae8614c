import pytest
import torch

from stateline.cache.specs import TileSpec
from stateline.kernels import Progress
from tests.kernels.harness import FORMS, Harness, kernels_of, randn


@pytest.mark.parametrize("form", FORMS)
@pytest.mark.parametrize("page_bytes", [256, 70_144])
def test_copying_pages_leaves_the_others_alone(form, page_bytes):
    pages = randn(6, page_bytes // 4).view(torch.uint8)
    expected = pages[[0, 4, 2, 0, 4, 0]]
    kernels_of(form).copy_pages(pages, torch.tensor([[4, 1], [0, 5], [0, 3]], device=pages.device))
    assert torch.equal(pages, expected)


@pytest.mark.parametrize("form", FORMS)
def test_a_states_pages_say_how_far_the_target_and_the_draft_have_folded(form):
    specs, lengths = [TileSpec(5, (4, 8), "state")], {False: 11, True: 20}
    source, target = (Harness(form, specs, torch.float32, schedule=[(21,)]) for _ in range(2))
    for is_draft, length in lengths.items():
        source.progress = Progress.of(source.arena, is_draft)
        source.step((length,))

    target.arena.bytes[target.arena.state_table] = source.arena.bytes[source.arena.state_table]

    for (is_draft, length), folded in zip(lengths.items(), (8, 16), strict=True):
        target.progress = Progress.of(target.arena, is_draft)
        target.progress.lengths.fill_(length)
        step, _ = target.step((1,))
        assert step.host_spans[0].folded == folded
