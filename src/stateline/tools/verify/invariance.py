"""`verify --batch-invariant`: runs the cases in every way that must leave their bits alone.

Each trial is compared with the cases run alone, whole and cold. One that differs is run again with
its layers recorded, to find the first that does.
"""

from collections.abc import Callable, Iterator, Mapping, Sequence
from dataclasses import replace
from typing import NamedTuple

from stateline.config.arguments import Settings
from stateline.config.engine import EngineConfig
from stateline.console import logger
from stateline.errors import InvalidArgumentError
from stateline.frontend.prompts import tokenize_prompts
from stateline.frontend.request_state import RequestState
from stateline.loading.files import ModelFiles
from stateline.outputs import RequestOutput
from stateline.protocol.worker_messages import ModelFacts
from stateline.sampling_params import SamplingParams
from stateline.tools.verify import features
from stateline.tools.verify.bit_report import BitCheck, BitReport
from stateline.tools.verify.bit_taps import BitTaps, LayerBits, first_difference, recording
from stateline.tools.verify.cases import make_cases
from stateline.tools.verify.probe import Case, Probe
from stateline.tools.verify.trace import TOP
from stateline.tools.verify.verification import find_tokenizer

_LONG_PROMPT = 1100  # tokens, which span several of attention's splits
_ROWS = {"cpu": 8, "cuda": 80}  # of the largest batch: on a GPU, enough for several GEMM tilings

# The token at each position, and the top logprobs there, which are equal only if their bits are.
Scores = dict[int, tuple[int, dict[int, str]]]
Answers = list[tuple[int, RequestOutput]]  # each with its case's number


class _Runner:
    """Runs cases on one engine. A request's seed is its case's number, by which taps know it."""

    def __init__(self, probe: Probe, cases: Sequence[Case]) -> None:
        self.probe, self.cases = probe, cases

    def run(
        self, numbers: Sequence[int], scores_prompts: bool = True, interrupts: bool = False
    ) -> Answers:
        requests = [self._request(number, scores_prompts) for number in numbers]
        waiting = list(requests)

        def interrupt() -> None:
            """Send an urgent request when one is halfway, which takes that one's only row."""
            if waiting and len(waiting[0].output.outputs[0].token_ids) > self._half(waiting[0]):
                params = SamplingParams(max_tokens=1, detokenize=False)
                urgent = RequestState("urgent", waiting.pop(0).prompt, params, None, priority=-1)
                self.probe.submit([urgent])

        self.probe.run(requests, on_step=interrupt if interrupts else None)
        return [(number, it.output) for number, it in zip(numbers, requests, strict=True)]

    def alone(self) -> Answers:
        return [answer for number in range(len(self.cases)) for answer in self.run([number])]

    def together(self, scores_prompts: bool = True) -> Answers:
        return self.run(range(len(self.cases)), scores_prompts)

    def crowded(self) -> Answers:
        """Fill every row, with copies of the cases in the opposite order."""
        count = len(self.cases)
        rows = max(self.probe.facts.max_num_seqs, count)
        return self.run([count - 1 - row % count for row in range(rows)])

    def preempted(self) -> Answers:
        return self.run(range(len(self.cases)), interrupts=True)

    def unscored(self) -> Answers:
        return self.together(scores_prompts=False)  # prompt logprobs bypass the cache

    def cached(self) -> Answers:
        return self.unscored() + self.unscored()

    def from_host(self) -> Answers:
        self.unscored()
        self.probe.client.core.scheduler.prefix_caching.evict_from_arena()
        return self.unscored()

    def _request(self, number: int, scores_prompt: bool) -> RequestState:
        (prompt, length), top = self.cases[number], min(TOP, self.probe.facts.vocab_size)
        params = SamplingParams(
            temperature=number % 2,  # greedy text repeats itself, so that drafts are accepted
            seed=number,
            max_tokens=length,
            ignore_eos=True,
            logprobs=top,
            prompt_logprobs=top if scores_prompt else None,
        )
        return RequestState(str(number), prompt, params, None)

    @staticmethod
    def _half(request: RequestState) -> int:
        return (request.params.max_tokens or 0) // 2


class _Trial(NamedTuple):
    name: str
    run: Callable[[_Runner], Answers]
    note: str = ""
    counter: str | None = None  # the metric that must rise, or the trial has shown nothing


def verify_invariance(
    settings: Settings,
    prompts: Sequence[object] = (),
    images: Sequence[object] = (),
    *,
    max_tokens: int = 32,
    against: Mapping[str, EngineConfig] | None = None,
) -> BitReport:
    config = settings.engine
    files = ModelFiles.open(config.model, config.revision, config.download_dir)
    tokenizer = find_tokenizer(settings, files)
    own = tokenize_prompts(prompts, tokenizer)
    longest = max([_LONG_PROMPT, *(len(prompt.token_ids) for prompt in own)]) + max_tokens
    whole = max(config.max_num_batched_tokens or 0, 2 * longest)
    plain = replace(features.plainest(config), max_num_batched_tokens=whole)

    logger.info("Running each prompt alone, whole and cold")
    with Probe(plain) as probe:
        facts = probe.facts
        cases = make_cases(own, images, probe.inputs.preprocessor, tokenizer, max_tokens)
        cases += _long_case(cases[-1], facts)
        with recording(probe) as taps:
            answers = [output for _, output in _Runner(probe, cases).alone()]
        baseline = _Baseline([_scores(output) for output in answers], taps)
        whole_texts = [_with_output(case, it) for case, it in zip(cases, answers, strict=True)]
        scored = _Trial("scored", _Runner.together, "each output, as part of a prompt")
        last = baseline.check(scored, _Runner(probe, whole_texts))

    checks = []
    for engine, trials in _engines(config, plain, facts, cases, against or {}):
        logger.info("Running %s", ", ".join(trial.name for trial in trials))
        with Probe(engine) as probe:
            runner = _Runner(probe, _held_cases(probe, cases))
            checks += [baseline.check(trial, runner) for trial in trials]
    if obstacle := features.obstacle_to_graphs(config, facts):
        checks.append(BitCheck("graphs", note=obstacle))
    description = f"{facts.architecture} in {facts.dtype} on {facts.device_name}"
    return BitReport(config.model, description, [*checks, last])


def _engines(
    config: EngineConfig,
    plain: EngineConfig,
    facts: ModelFacts,
    cases: Sequence[Case],
    against: Mapping[str, EngineConfig],
) -> Iterator[tuple[EngineConfig, list[_Trial]]]:
    """Yield each engine to start, with its trials. `config` is the user's."""
    rows = config.max_num_seqs or _ROWS[facts.device.partition(":")[0]]
    yield replace(plain, max_num_seqs=rows), [_Trial("batched", _Runner.crowded)]

    narrow = replace(plain, max_num_seqs=1, max_num_batched_tokens=features.CHUNK_TOKENS)
    chunked = _Trial("chunked", _Runner.alone, f"{features.CHUNK_TOKENS} tokens a step")
    preempted = _Trial("preempted", _Runner.preempted, "preemptions", "num_preemptions")
    yield narrow, [chunked, preempted]

    tokens = sum(len(prompt.token_ids) + length for prompt, length in cases)
    held = tokens * (facts.kv_bytes_per_token + facts.window_bytes_per_token)
    held += 4 * len(cases) * (facts.state_bytes + facts.ring_bytes)
    usual = replace(
        plain,
        max_num_seqs=rows,
        enforce_eager=config.enforce_eager,
        enable_prefix_caching=True,
        kv_offloading_size=config.kv_offloading_size or 2 * held / 2**30 + 1 / 16,
    )
    cached = _Trial("cached", _Runner.cached, "tokens reused", "prefix_cache_hits")
    loaded = _Trial("host tier", _Runner.from_host, "tokens loaded", "external_prefix_cache_hits")
    trials = [cached, loaded]
    if not features.obstacle_to_graphs(config, facts):
        trials.insert(0, _Trial("graphs", _Runner.crowded))
    yield usual, trials

    speculation = replace(config.speculative_config or features.NGRAMS, adaptive=False)
    drafted = _Trial("speculative", _Runner.cached, "drafts", "spec_decode_num_draft_tokens")
    yield replace(usual, speculative_config=speculation, kv_offloading_size=0.0), [drafted]

    for flags, other in against.items():
        other = replace(other, max_num_seqs=other.max_num_seqs or rows)
        yield other, [_Trial(f"against {flags}", _Runner.together)]


class _Baseline(NamedTuple):
    """Compares trials with the cases run alone."""

    expected: list[Scores]
    taps: BitTaps | None

    def check(self, trial: _Trial, runner: _Runner) -> BitCheck:
        probe, note = runner.probe, trial.note
        if trial.name == "graphs" and not probe.facts.uses_graphs:
            return BitCheck(trial.name, note="they can't hold gloo's collectives")
        before = probe.count(trial.counter) if trial.counter else 0
        same = [
            scores == self.expected[number][position]
            for number, output in trial.run(runner)
            for position, scores in _scores(output).items()
            if position in self.expected[number]
        ]
        if trial.counter:
            count = probe.count(trial.counter) - before
            note = f"{count:,} {note}"
            if not count and all(same):
                return BitCheck(trial.name, note=note)
        layer = None if all(same) else self._first_layer(trial, runner)
        return BitCheck(trial.name, len(same), same.count(False), note, layer)

    def _first_layer(self, trial: _Trial, runner: _Runner) -> LayerBits | None:
        runner.probe.reset_prefix_cache()
        with recording(runner.probe, self.taps) as taps:
            trial.run(runner)
        return first_difference(taps) if taps and self.taps else None


def _long_case(case: Case, facts: ModelFacts) -> list[Case]:
    """Return the case with its last tokens repeated up to a long prompt, if there is room."""
    prompt, length = case
    room = min(_LONG_PROMPT, (facts.max_model_len or 2**31) - length - 1) - len(prompt.token_ids)
    if room <= 0:
        return []
    added = (prompt.token_ids[-50:] * room)[:room]
    return [Case(prompt._replace(token_ids=prompt.token_ids + added), length)]


def _held_cases(probe: Probe, cases: Sequence[Case]) -> Sequence[Case]:
    """Return the cases within an engine's limits. Only the last, which is long, may be left out."""
    if not all(map(probe.holds, cases[:-1])):
        raise InvalidArgumentError(
            "One of the engines has no room for the prompts or their images. Set --max-model-len "
            "and --limit-mm-per-prompt, outside any --against."
        )
    return cases if probe.holds(cases[-1]) else cases[:-1]


def _with_output(case: Case, output: RequestOutput) -> Case:
    """The case with all but the last token of its output in its prompt."""
    prompt = case.prompt
    return Case(prompt._replace(token_ids=prompt.token_ids + output.outputs[0].token_ids[:-1]), 1)


def _scores(output: RequestOutput) -> Scores:
    (completion,), prompt = output.outputs, output.prompt_token_ids
    token_ids = prompt + completion.token_ids
    reported = [
        *enumerate(output.prompt_logprobs or ()),
        *enumerate(completion.logprobs or (), len(prompt)),
    ]
    return {
        position: (token_ids[position], {token: it.logprob.hex() for token, it in top.items()})
        for position, top in reported
        if top is not None
    }
