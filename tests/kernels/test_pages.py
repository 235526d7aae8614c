import pytest
import torch

from tests.kernels.harness import FORMS, kernels_of, randn


@pytest.mark.parametrize("form", FORMS)
@pytest.mark.parametrize("page_bytes", [256, 70_144])
def test_copying_pages_leaves_the_others_alone(form, page_bytes):
    pages = randn(6, page_bytes // 4).view(torch.uint8)
    expected = pages[[0, 4, 2, 0, 4, 0]]
    kernels_of(form).copy_pages(pages, torch.tensor([[4, 1], [0, 5], [0, 3]], device=pages.device))
    assert torch.equal(pages, expected)
