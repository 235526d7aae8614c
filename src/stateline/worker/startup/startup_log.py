"""Tells the user what start-up chose, and which of their limits it had to cut."""

from stateline.console import logger
from stateline.protocol.worker_messages import ModelFacts
from stateline.worker.startup.sizing import readable
from stateline.worker.startup.worker_setup import WorkerSetup


def log_startup(setup: WorkerSetup, facts: ModelFacts, pages: int) -> None:
    config, layout, requested = setup.config, setup.layout, setup.requested
    dtypes = facts.dtype + (f", {facts.state_dtype} state" if layout.state_pages else "")
    kernels = f"{setup.kernels_name} kernels" + (", CUDA graphs" if setup.uses_graphs else "")
    if setup.wants_graphs and not setup.uses_graphs:
        kernels += ", eagerly (a CUDA graph can't hold gloo's collectives)"
    if config.attention_backend != "auto":
        kernels += f", {config.attention_backend} attention"
    logger.info(f"{facts.architecture} on {facts.device} ({facts.device_name})")
    logger.info(f"Running in {dtypes}, with {kernels}")

    arena = readable(pages * layout.page_bytes)
    lazily = ", taken as it is used" if setup.device.type == "cpu" else ""
    logger.info(f"Memory: weights {readable(setup.weight_bytes)}, arena {arena}{lazily}")
    if setup.ranks.size > 1:
        each = ", ".join(map(readable, setup.weight_bytes_by_rank))
        logger.info(f"That is the first rank's. Weights by rank: {each}")

    if (length := facts.max_model_len) != requested.max_model_len:
        logger.warning(
            f"max_model_len is cut from the config's {requested.max_model_len:,} "
            f"to the {length:,} tokens that fit"
        )
    else:
        origin = "as asked" if config.max_model_len else "from the config"
        logger.info(f"max_model_len: {length:,}, {origin}" if length else "No length limit")

    if (inputs := facts.max_encoder_inputs) < requested.max_encoder_inputs:
        logger.warning(
            f"Images in a request are cut from {requested.max_encoder_inputs} "
            f"to the {inputs} that fit"
        )

    fitting = f"{pages // layout.sequence_pages(length or 0):,} sequences"
    size = f"of {length:,} tokens" if layout.page_tokens else "of any length"
    fewer = facts.max_num_seqs < requested.max_num_seqs
    cut = f" (max_num_seqs is cut from {requested.max_num_seqs:,})" if fewer else ""
    logger.info(f"{fitting} {size} fit; up to {facts.max_num_seqs:,} run at once{cut}")
