"""A backend for lm-evaluation-harness. Importing this registers it there as "stateline"."""

import os
import sys
from collections.abc import Mapping
from itertools import islice
from typing import Any

from stateline.config import checks
from stateline.config.arguments import check_arguments, require_raw_logprobs
from stateline.console import logger, progress
from stateline.entrypoints.llm_engine import LLMEngine
from stateline.errors import GenerationError, InvalidArgumentError, StatelineError
from stateline.frontend.chat.renderer import render_conversations
from stateline.frontend.preprocess import EncoderDecoderPreprocessor
from stateline.frontend.prompts import Prompt
from stateline.frontend.tokenization.tokenizer import EncodeOptions, require_tokenizer
from stateline.outputs import RequestOutput
from stateline.sampling_params import SamplingParams

try:
    from lm_eval.api.instance import Instance
    from lm_eval.api.model import TemplateLM
    from lm_eval.api.registry import register_model
    from lm_eval.models.utils import normalize_gen_kwargs, postprocess_generated_text
    from lm_eval.utils import get_rolling_token_windows, make_disjoint_window
except ImportError as error:

    class _MissingExtraError(StatelineError, ImportError):
        pass

    raise _MissingExtraError(
        f"Evaluation needs a recent lm-eval ({error}). Run: pip install --upgrade lm-eval"
    ) from error

__all__ = ["StatelineLM"]

Pair = tuple[list[int], list[int]]  # a context, and the continuation to score

_USUAL_WINDOW = 2048  # what lm-eval's own backends roll over a text, for a model with no limit
_SEED = 1234  # as in lm-eval's vllm backend, so that a sampled score can be repeated
_SCORING = SamplingParams(temperature=0, max_tokens=1, prompt_logprobs=0, detokenize=False)
_FIXED = {"num_beams": checks.Fixed((1,), "there is no beam search")}


@register_model("stateline")
class StatelineLM(TemplateLM):
    """lm-eval's model interface. It takes `LLM`'s arguments, and those of lm-eval's backends.

    `batch_size` has no effect, since the engine gets every request at once and batches them itself.
    """

    def __init__(
        self,
        pretrained: str | os.PathLike[str],
        *,
        device: str | None = None,
        batch_size: int | str | None = None,
        max_batch_size: int | None = None,
        max_length: int | None = None,
        max_gen_toks: int = 256,
        add_bos_token: bool | None = None,
        prefix_token_id: int | None = None,
        chat_template_args: Mapping[str, Any] | None = None,
        think_end_token: str | int | None = None,
        **arguments: Any,
    ) -> None:
        super().__init__()
        self.max_gen_toks = checks.integer("max_gen_toks", max_gen_toks, 1)
        max_length = checks.optional_integer("max_length", max_length, 1)
        self._add_bos_token = add_bos_token
        self._prefix_token_id = checks.optional_integer("prefix_token_id", prefix_token_id, 0)
        self._chat_template_args = chat_template_args

        device = "cuda" if device == "cuda:0" else device  # lm-eval's default
        arguments = {"device": device, "max_num_seqs": max_batch_size, "seed": _SEED, **arguments}
        self._engine = LLMEngine(
            require_raw_logprobs(check_arguments(pretrained, arguments), "lm-eval")
        )
        self._tokenizer = require_tokenizer(self._engine.tokenizer, "Evaluation")
        self.tokenizer = self._tokenizer.pretrained
        if isinstance(think_end_token, int):
            think_end_token = self._tokenizer.token_text(think_end_token)
        self._think_end_token = think_end_token
        self._preprocessor = self._engine.inputs.preprocessor
        has_encoder = isinstance(self._preprocessor, EncoderDecoderPreprocessor)
        self.backend = "seq2seq" if has_encoder else "causal"
        # A scored prompt has its last token too, and the engine wants room for one more.
        limit = self._engine.facts.max_model_len
        self.max_length = min(max_length or sys.maxsize, limit - 2 if limit else sys.maxsize)

    @property
    def eot_token_id(self) -> int:
        return self.tokenizer.eos_token_id

    @property
    def prefix_token_id(self) -> int:
        """The token that stands in for an empty context."""
        for token_id in (self._prefix_token_id, self.tokenizer.bos_token_id, self.eot_token_id):
            if token_id is not None:
                return token_id
        raise InvalidArgumentError("The tokenizer has no BOS or EOS. Pass prefix_token_id.")

    @property
    def tokenizer_name(self) -> str:
        return self.tokenizer.name_or_path.replace("/", "__")

    def tok_encode(
        self, string: str, add_special_tokens: bool | None = None, **_: Any
    ) -> list[int]:
        if add_special_tokens is None:
            bos = self._tokenizer.bos_token
            has_bos = bos is not None and string.startswith(bos)  # a chat template writes its own
            add_special_tokens = self._add_bos_token is not False and not has_bos
        token_ids = self._tokenizer.encode(string, add_special_tokens=add_special_tokens)
        bos_id = self.tokenizer.bos_token_id
        wants_bos = add_special_tokens and self._add_bos_token and bos_id is not None
        # Many tokenizers have a BOS, but add none by themselves.
        return [bos_id, *token_ids] if wants_bos and token_ids[:1] != [bos_id] else token_ids

    def apply_chat_template(
        self, chat_history: list[dict[str, str]], add_generation_prompt: bool = True
    ) -> str:
        (prompt,) = render_conversations(
            chat_history,
            self._tokenizer,
            chat_template_kwargs=self._chat_template_args,
            add_generation_prompt=add_generation_prompt,
            continue_final_message=not add_generation_prompt,
            encoding=EncodeOptions(add_special_tokens=False, must_fit=False),  # it is cut later
        )
        assert prompt.text is not None
        return prompt.text

    def loglikelihood_rolling(
        self, requests: list[Instance], disable_tqdm: bool = False
    ) -> list[float]:
        size = _USUAL_WINDOW if self.max_length == sys.maxsize else self.max_length
        texts = [self.tok_encode(request.args[0]) for request in requests]
        windows = [
            list(get_rolling_token_windows(text, self.prefix_token_id, size, context_len=1))
            for text in texts
        ]
        pairs = [make_disjoint_window(window) for of_text in windows for window in of_text]
        scores = iter(self._score(pairs, disable_tqdm))
        return [sum(logprob for logprob, _ in islice(scores, len(of_text))) for of_text in windows]

    def generate_until(self, requests: list[Instance], disable_tqdm: bool = False) -> list[str]:
        options = [normalize_gen_kwargs(request.args[1], self.max_gen_toks) for request in requests]
        rooms = [self._room_for_context(each["max_gen_toks"]) for each in options]
        contexts = [
            self.tok_encode(request.args[0]) or [self.prefix_token_id] for request in requests
        ]
        prompts = [Prompt(None, context) for context in _cut(contexts, rooms)]
        params = [self._sampling_params(**each) for each in options]
        outputs = self._run("Generating", prompts, params, disable_tqdm)
        return [
            postprocess_generated_text(output.outputs[0].text, each["until"], self._think_end_token)
            for output, each in zip(outputs, options, strict=True)
        ]

    def _loglikelihood_tokens(
        self, requests: list[tuple[object, list[int], list[int]]], disable_tqdm: bool = False
    ) -> list[tuple[float, bool]]:
        return self._score([(context, ending) for _, context, ending in requests], disable_tqdm)

    def _score(self, pairs: list[Pair], quietly: bool) -> list[tuple[float, bool]]:
        """Return each continuation's logprob, and whether greedy decoding would produce it."""
        endings = [ending for _, ending in pairs]
        rooms = [self._room_for_context(len(ending) - 1) for ending in endings]
        contexts = _cut([context or [self.prefix_token_id] for context, _ in pairs], rooms)
        prompts = [self._scored_prompt(*pair) for pair in zip(contexts, endings, strict=True)]
        scores = []
        outputs = self._run("Scoring", prompts, _SCORING, quietly)
        for output, ending in zip(outputs, endings, strict=True):
            entries: list[Any] = output.prompt_logprobs or []
            last = entries[len(entries) - len(ending) :]
            chosen = [entry[token] for entry, token in zip(last, ending, strict=True)]
            greedy = all(each.rank == 1 for each in chosen)
            scores.append((sum(each.logprob for each in chosen), greedy))
        return scores

    def _scored_prompt(self, context: list[int], ending: list[int]) -> Prompt:
        if isinstance(preprocessor := self._preprocessor, EncoderDecoderPreprocessor):
            return Prompt(
                None, preprocessor.decoder_start + ending, encoder_prompt=Prompt(None, context)
            )
        # The context isn't scored, so the choices that share it can reuse it.
        return Prompt(None, context + ending, first_scored=len(context))

    def _room_for_context(self, following: int) -> int:
        if following >= self.max_length:
            raise InvalidArgumentError(
                f"A request's continuation or max_gen_toks leaves no room for a context within "
                f"{self.max_length} tokens. Lower max_gen_toks, or raise max_length and "
                "max_model_len."
            )
        return self.max_length - following * (self.backend == "causal")

    def _sampling_params(
        self, until: list[str | None], max_gen_toks: int, do_sample: bool, **others: Any
    ) -> SamplingParams:
        checks.other_arguments("A task", {"num_beams": others.pop("num_beams", 1)}, _FIXED)
        # In reasoning a stop string means nothing, so then the text is cut afterwards.
        stops = [] if self._think_end_token else [stop for stop in until if stop]
        # Special tokens are left out of the text, where a stop string is looked for.
        added = self.tokenizer.get_added_vocab()
        thought_id = added.get(self._think_end_token)
        skips = thought_id is None or self._tokenizer.is_ordinary_text(thought_id)
        return SamplingParams(
            **{"temperature": float(do_sample), "skip_special_tokens": skips, **others},
            max_tokens=max_gen_toks,
            stop=stops,
            stop_token_ids=[added[stop] for stop in stops if stop in added],
        )

    def _run(
        self, activity: str, prompts: list[Prompt], params: object, quietly: bool
    ) -> list[RequestOutput]:
        requests = self._engine.inputs.process(prompts, params)
        with progress(activity, len(requests), enabled=not quietly) as advance:
            self._engine.run(requests, on_finished=advance)
        completions = [each for request in requests for each in request.output.outputs]
        if causes := [each.stop_reason for each in completions if each.finish_reason == "error"]:
            raise GenerationError(
                f"{len(causes)} of {len(completions)} requests failed, so nothing is scored. "
                f"{causes[0]}"
            )
        return [request.output for request in requests]


def _cut(contexts: list[list[int]], rooms: list[int]) -> list[list[int]]:
    """Keep the end of each context, as lm-eval's own backends do."""
    paired = list(zip(contexts, rooms, strict=True))
    if too_long := sum(len(context) > room for context, room in paired):
        logger.warning("%d context(s) lose their beginning, to fit the model's length.", too_long)
    return [context[-room:] for context, room in paired]
