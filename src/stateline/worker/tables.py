"""Keeps the arena's page tables as the scheduler has them."""

import numpy as np

from stateline.kernels import Arena
from stateline.kernels.transfer import upload
from stateline.protocol.worker_messages import SchedulerOutput


def update_tables(arena: Arena, plan: SchedulerOutput) -> None:
    device = arena.bytes.device
    if plan.new_sequences:
        rows = upload([new.row for new in plan.new_sequences], device)
        pages = [new.state_pages for new in plan.new_sequences]
        arena.state_table[rows] = upload(pages, device, np.int32)
    for new in plan.new_sequences:
        if pages_of_inputs := new.cross_pages:
            table = arena.cross_table[new.row]
            table[: len(pages_of_inputs)] = upload(pages_of_inputs, device)
    if plan.kv_pages:
        places: list[int] = []
        page_ids: list[int] = []
        for row, first_index, added in plan.kv_pages:
            first = row * arena.kv_table.shape[1] + first_index
            places += range(first, first + len(added))
            page_ids += added
        arena.kv_table.view(-1)[upload(places, device)] = upload(page_ids, device, np.int32)
