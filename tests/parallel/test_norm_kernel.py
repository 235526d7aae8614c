"""The gated norm over parts of groups, against float64."""

import pytest
import torch
from torch.nn import functional as F

from stateline.kernels.interface.basic import WiderGroups
from tests.kernels.harness import DTYPES, FORMS, assert_close, kernels_of, randn

WIDTH, EPS = 1200, 0.05


@pytest.mark.parametrize("form", FORMS)
@pytest.mark.parametrize("dtype", DTYPES)
@pytest.mark.parametrize(("parts", "norm_first"), [(1, False), (3, False), (12, True)])
def test_parts_are_scaled_by_their_whole_groups(form, dtype, parts, norm_first):
    torch.manual_seed(0)
    x, gate = randn(5, 2 * WIDTH, dtype=dtype).chunk(2, dim=1)
    weight, opening = randn(WIDTH, dtype=dtype), F.silu(gate.double())
    elsewhere, width = 500 * randn(5, parts).abs(), 2 * WIDTH // parts

    y = (x.double() if norm_first else x * opening).unflatten(1, (parts, -1))
    y = y / ((y.square().sum(2) + elsewhere) / width + EPS).sqrt()[..., None]
    expected = y.flatten(1) * weight * (opening if norm_first else 1)
    wider = WiderGroups(width, lambda sums: sums.add_(elsewhere))
    actual = kernels_of(form).gated_rms_norm(x, gate, weight, parts, EPS, norm_first, wider)
    assert_close(actual, expected, dtype)
