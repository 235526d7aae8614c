"""How a recurrent state is stored: in float32, in bfloat16, or in float16 or int8 with row scales.

bfloat16 rounds away a slow head's decay, so its error grows through a long generation. float16 has
three more bits but a narrow range, so each row is divided by a power of two of its own. That scale
is stored as one byte, its float32 exponent (E8M0), and applying it rounds nothing.

An int8 row has a float32 scale, which maps its largest value to 127. A power of two would waste
up to one of the seven bits, and a shorter float would round away a slow decay.
"""

import torch

from stateline.cache.specs import Precision

MANTISSA_BITS = 23  # of a float32; its exponent lies above them
# A row's largest value is scaled into [2**14, 2**15), where rounding up can't overflow float16.
# Values down to 2**-28 of it then keep all their bits.
ROW_EXPONENT = 14
INT8_MAX = 127
LEAST_INT8_SCALE = 2.0**-120  # of a row of zeros
_SCALE_DTYPES = {torch.float16: torch.uint8, torch.int8: torch.float32}


def arena_dtypes(
    model: torch.dtype, state: torch.dtype, fp8_kv: bool = False
) -> dict[Precision, torch.dtype]:
    """The dtype of each precision that a layer can declare, and of any scales."""
    dtypes: dict[Precision, torch.dtype] = {
        "model": model,
        "state": state,
        "float32": torch.float32,
        "int32": torch.int32,
    }
    if state in _SCALE_DTYPES:
        dtypes["scale"] = _SCALE_DTYPES[state]
    if fp8_kv:  # as bytes, since Triton refuses FP8's own dtype before sm_89
        dtypes["kv"], dtypes["kv_scale"] = torch.uint8, torch.bfloat16
    return dtypes
