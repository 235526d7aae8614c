"""Runs the cases again with one of the engine's features switched on at a time."""

from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass, field, replace

from torch import Tensor

from stateline.config.engine import EngineConfig, SpeculativeConfig
from stateline.console import logger
from stateline.errors import InvalidArgumentError
from stateline.executor.uniproc import UniProcExecutor
from stateline.protocol.worker_messages import ModelFacts
from stateline.tools.verify.head_check import draft_errors, record_drafts
from stateline.tools.verify.probe import Case, Probe
from stateline.tools.verify.trace import Trace

BATCH = 4  # fewer than there are cases, so that one starts while others decode
CHUNK_TOKENS = 13  # shares no factor with the ring, a page or the scan's chunk
_DRAFTING_TOKENS = 77  # chunks the longer prompts, and leaves a batch room for 8 drafts
NGRAMS = SpeculativeConfig(drafts=4, shortest_ngram=1, longest_ngram=3, adaptive=False)

_OFF = "the flags switch it off"


@dataclass
class Variant:
    """The cases' traces under one feature, such as chunked prefill or CUDA graphs."""

    name: str
    note: str
    traces: list[Trace] = field(default_factory=list)  # none if it couldn't be run
    precision: str = "float32"
    draft_errors: Tensor | None = None  # a draft head's, which has no traces


def plainest(config: EngineConfig) -> EngineConfig:
    """Return the baseline's config: no CUDA graphs, no prefix caching and no speculation."""
    return replace(
        config,
        enforce_eager=True,
        enable_prefix_caching=False,
        kv_offloading_size=0.0,
        speculative_config=None,
        max_num_seqs=config.max_num_seqs or BATCH,
    )


def on_the_same_engine(plain: Probe, cases: Sequence[Case]) -> Iterator[Variant]:
    """Yield the variants that need no new engine: repeated and batched."""
    yield Variant("repeated", "in memory that others have used", plain.alone(cases[::-1])[::-1])
    if (batch := plain.facts.max_num_seqs) == 1:
        yield Variant("batched", "only one sequence runs at a time")
    else:
        yield Variant("batched", f"{min(batch, len(cases))} at a time", plain.together(cases))


def on_other_engines(
    config: EngineConfig, plain: EngineConfig, facts: ModelFacts, cases: Sequence[Case]
) -> Iterator[Variant]:
    """Yield the variants that each start an engine: chunked, graphs, cached, host, speculative.

    `config` is the user's, and `facts` are those of the `plain` engine.
    """
    with _start("chunked prompts", replace(plain, max_num_batched_tokens=CHUNK_TOKENS)) as probe:
        yield Variant("chunked", f"{CHUNK_TOKENS} tokens a step", probe.alone(cases))

    usual = replace(plain, enforce_eager=config.enforce_eager)
    if obstacle := obstacle_to_graphs(config, facts):
        yield Variant("graphs", obstacle)
    else:
        with _start("CUDA graphs", usual) as probe:
            if probe.facts.uses_graphs:
                yield Variant("graphs", "in a batch", probe.together(cases))
            else:
                yield Variant("graphs", "they can't hold gloo's collectives")

    if config.enable_prefix_caching:
        # With the user's drafts, since faults hide where features meet.
        drafting = replace(usual, speculative_config=config.speculative_config)
        yield _cached(drafting, cases)
        if config.kv_offloading_size:
            yield _from_host(replace(drafting, kv_offloading_size=config.kv_offloading_size), cases)
    else:
        yield Variant("cached", _OFF)
    speculation = config.speculative_config or NGRAMS
    yield _speculative(replace(usual, speculative_config=speculation), cases)
    if speculation.draft_head:
        always = replace(speculation, adaptive=False)
        yield _draft_head(replace(config, speculative_config=always), cases)


def against(others: Mapping[str, EngineConfig], cases: Sequence[Case]) -> Iterator[Variant]:
    """Yield a variant for each `--against`."""
    for flags, config in others.items():
        with _start(flags, replace(config, max_num_seqs=config.max_num_seqs or BATCH)) as probe:
            if not all(probe.holds(case) for case in cases):
                raise InvalidArgumentError(
                    f'The engine of --against "{flags}" has no room for the prompts or their '
                    "images. Put --max-model-len and --limit-mm-per-prompt outside --against."
                )
            yield Variant(f"against {flags}", "", probe.together(cases), probe.precision)


def obstacle_to_graphs(config: EngineConfig, facts: ModelFacts) -> str | None:
    if facts.device == "cpu":
        return "they need a GPU"
    if config.kernels == "torch":
        return "they need the Triton kernels"
    return _OFF if config.enforce_eager else None


def _cached(config: EngineConfig, cases: Sequence[Case]) -> Variant:
    with _start("prefix reuse", replace(config, enable_prefix_caching=True)) as probe:
        probe.together(cases, score_prompts=False)
        before = probe.count("prefix_cache_hits")
        traces = probe.together(cases, score_prompts=False)  # prompt logprobs bypass the cache
        hits = probe.count("prefix_cache_hits") - before
    if not hits:
        return Variant("cached", "no prefix was reused")
    return Variant("cached", f"{hits:,} tokens reused", traces)


def _from_host(config: EngineConfig, cases: Sequence[Case]) -> Variant:
    with _start("the host tier", replace(config, enable_prefix_caching=True)) as probe:
        probe.together(cases, score_prompts=False)
        probe.client.core.scheduler.prefix_caching.evict_from_arena()
        traces = probe.together(cases, score_prompts=False)
        hits = probe.count("external_prefix_cache_hits")
    if not hits:
        return Variant("host tier", "no prefix came back")
    return Variant("host tier", f"{hits:,} tokens loaded", traces)


def _speculative(config: EngineConfig, cases: Sequence[Case]) -> Variant:
    with _start("speculation", config) as probe:
        traces = probe.together(cases, score_prompts=False)
        drafted = probe.count("spec_decode_num_draft_tokens")
        accepted = probe.count("spec_decode_num_accepted_tokens")
    if not drafted:
        return Variant("speculative", "no token was drafted")
    return Variant("speculative", f"{accepted:,} of {drafted:,} drafts accepted", traces)


def _draft_head(config: EngineConfig, cases: Sequence[Case]) -> Variant:
    """Record drafts in a batch of chunked prompts, cold and then from the prefix cache."""
    config = replace(config, max_num_seqs=BATCH, max_num_batched_tokens=_DRAFTING_TOKENS)
    with _start("the draft head", config) as probe:
        if not isinstance(executor := probe.client.core.executor, UniProcExecutor):
            return Variant("draft head", "it runs in other processes")
        recorded = record_drafts(probe.client.core)
        for _ in range(2):
            probe.together(cases, score_prompts=False)
        errors = draft_errors(executor.worker.runner.forward, recorded)
    if not len(errors):
        return Variant("draft head", "no token was drafted")
    return Variant(
        "draft head", f"{len(errors):,} drafts, against the plain head", draft_errors=errors
    )


def _start(what: str, config: EngineConfig) -> Probe:
    logger.info("Running with %s", what)
    return Probe(config)
