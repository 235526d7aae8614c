from stateline.cache.specs import Precision, TileSpec
from stateline.kernels import RING


def ring_tiles(count: int, entry_size: int, precision: Precision) -> TileSpec:
    """A draft takes two entries: one as it is verified, and one while it waits to be folded."""
    return TileSpec(count, (RING, entry_size), precision, rows_per_draft=2)
