import pytest
import torch
import triton.language as tl
from triton.runtime import interpreter

from stateline.kernels.interface.fp8 import FP8
from stateline.kernels.triton import fp8_tiles
from tests.parallel.conftest import split_llm  # noqa: F401


@pytest.fixture
def fp8_card(monkeypatch):
    """The kernels of a card with FP8. Without a GPU, the interpreter stands in for one."""
    if torch.cuda.is_available():
        if not fp8_tiles.has_fp8():
            pytest.skip("needs a GPU with FP8")
        return
    convert = interpreter._convert_float

    # The interpreter's own rounding loses a carry into the exponent, and misreads subnormals.
    def convert_with_torch(data, source, target, rounding):
        if (source, target) == (tl.float32, tl.float8e4nv):
            return torch.tensor(data).to(FP8).view(torch.uint8).numpy()
        if (source, target) == (tl.float8e4nv, tl.float16):
            return torch.tensor(data).view(FP8).half().numpy()
        return convert(data, source, target, rounding)

    monkeypatch.setattr(interpreter, "_convert_float", convert_with_torch)
    monkeypatch.setattr(fp8_tiles, "has_fp8", lambda: True)
