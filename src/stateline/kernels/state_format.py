"""How a recurrent state is stored: in float32, in bfloat16, or in float16 with row scales.

bfloat16 rounds away a slow head's decay, so its error grows through a long generation. float16 has
three more bits but a narrow range, so each row is divided by a power of two of its own. That scale
is stored as one byte, its float32 exponent (E8M0), and applying it rounds nothing.
"""

import torch

from stateline.cache.specs import Precision

MANTISSA_BITS = 23  # of a float32; its exponent lies above them
# A row's largest value is scaled into [2**14, 2**15), where rounding up can't overflow float16.
# Values down to 2**-28 of it then keep all their bits.
ROW_EXPONENT = 14


def arena_dtypes(model: torch.dtype, state: torch.dtype) -> dict[Precision, torch.dtype]:
    """The dtype of each precision that a layer can declare, and of the state's scales if any."""
    dtypes: dict[Precision, torch.dtype] = {
        "model": model,
        "state": state,
        "float32": torch.float32,
        "int32": torch.int32,
    }
    if state == torch.float16:
        dtypes["scale"] = torch.uint8
    return dtypes
