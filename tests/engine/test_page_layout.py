from math import prod

from hypothesis import given
from hypothesis import strategies as st

from stateline.cache.layout import ALIGNMENT, lay_out
from stateline.cache.specs import KVSpec, TileSpec

tile_specs = st.builds(
    TileSpec,
    st.integers(1, 40),
    st.tuples(st.integers(1, 9), st.integers(1, 70)),
    st.sampled_from(["model", "state", "float32"]),
)
kv_specs = st.builds(KVSpec, st.integers(1, 3), st.integers(1, 20))
STATES = [{"state": 4}, {"state": 2, "scale": 1}, {"state": 1, "scale": 4}]


@given(st.lists(tile_specs | kv_specs, min_size=1, max_size=8), st.sampled_from(STATES))
def test_no_tile_overlaps_another_or_leaves_its_page(specs, state):
    itemsizes = {"model": 2, "float32": 4, "int32": 4} | state
    layout, extents = lay_out(specs, itemsizes), []
    for spec, place in layout.tiles.items():
        size = prod(spec.shape) * itemsizes[spec.precision]
        for slot in range(place.first_slot, place.first_slot + spec.count):
            page, offset = slot // place.per_page, slot % place.per_page * place.stride_bytes
            assert page < layout.state_pages and offset + size <= layout.page_bytes
            extents.append((page * layout.page_bytes + offset, size))
    for spec, offset in layout.kv_offsets.items():
        size = layout.page_tokens * 2 * spec.heads * spec.head_size * itemsizes["model"]
        assert offset + size <= layout.page_bytes
        extents.append((layout.state_pages * layout.page_bytes + offset, size))

    end = 0
    for start, size in sorted(extents):
        assert start >= end and start % ALIGNMENT == 0
        end = start + size
