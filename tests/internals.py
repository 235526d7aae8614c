"""The ways in which tests of behaviour reach behind the public interface.

When the engine is rearranged, this file changes and those tests don't. Only the unit tests of a
module import that module themselves.
"""

from contextlib import contextmanager
from dataclasses import replace
from functools import partial
from itertools import count
from math import prod
from unittest.mock import patch

import torch

from stateline.frontend.prompts import tokenize_prompts
from stateline.layers.weight import weights_of
from stateline.loading.files import read_json
from stateline.models import build_model
from stateline.models.base.model import ImageOptions

# A running engine


def engine_of(llm):
    return llm._engine.client.core


def layout_of(llm):
    return engine_of(llm).executor.layout


def worker_of(llm):
    return engine_of(llm).executor.worker


def workers_of(llm):
    """Return every rank's worker. Several ranks must be threads."""
    return getattr(engine_of(llm).executor, "workers", [worker_of(llm)])


def record_steps(llm):
    """Return a list that gains each step as it is sent to the workers."""
    executor, steps = engine_of(llm).executor, []
    execute_model = executor.execute_model
    executor.execute_model = lambda step: (steps.append(step), execute_model(step))
    return steps


def submit(llm, prompts, params):
    """Queue prompts for a test that steps the engine itself. Return their sequences' ids."""
    engine = llm._engine
    requests = engine.inputs.process(tokenize_prompts(prompts, engine.tokenizer), params)
    engine.submit(requests)
    return [sequence_id for request in requests for sequence_id in request.sequence_ids]


@contextmanager
def aborting(llm, steps):
    """Abort each request of the next call after its number of steps, as `AsyncLLM.abort` does."""
    engine, requests, taken = llm._engine, [], count(1)
    submit, step = engine.submit, engine.step

    def remember_and_submit(new, **options):
        requests.extend(new)
        submit(new, **options)

    def step_and_abort():
        finished, now = step(), next(taken)
        due = [request for request, last in zip(requests, steps, strict=True) if last == now]
        engine.client.abort(engine.outputs.remove(due))
        return finished

    with patch.multiple(engine, submit=remember_and_submit, step=step_and_abort):
        yield


def arena_bytes(llm, sequences, tokens):
    """Return the `kv_cache_memory_bytes` for so many sequences of so many tokens, and a page."""
    pages = sequences * layout_of(llm).sequence_pages(tokens) + 1
    return pages * max(worker.layout.page_bytes for worker in workers_of(llm))


@torch.inference_mode()
def poison(llm):
    """Fill the arena with bytes that are NaN in every dtype."""
    for worker in workers_of(llm):
        worker.runner.forward.arena.bytes.fill_(0xFF)


def evict_to_host(llm):
    """Leave an idle engine's cache only in its host tier, and its arena full of NaN."""
    engine = engine_of(llm)
    engine.scheduler.prefix_caching.evict_from_arena()
    for worker in workers_of(llm):
        with torch.inference_mode():
            worker.host_pages.wait_for(engine.scheduler.transfers.settled)
    poison(llm)


def wrap_scheduler(llm, name, wrapper):
    """Call `wrapper(scheduler, method, ...)` for a method, even once the scheduler is replaced."""
    engine = engine_of(llm)
    make = engine._new_scheduler

    def wrapped(scheduler):
        setattr(scheduler, name, partial(wrapper, scheduler, getattr(scheduler, name)))
        return scheduler

    wrapped(engine.scheduler)
    engine._new_scheduler = lambda: wrapped(make())


def preempt_at(llm, lengths):
    """The arena seems full when the youngest has reached each length, even if it has no KV."""
    lengths = list(lengths)

    def grow_unless_full(scheduler, grow, decoding):
        last = next(reversed(scheduler.running.values()), None)
        reached = last and (len(last.token_ids) if last.decoding else last.num_prefilled_tokens)
        if not (lengths and reached and reached >= lengths[0]):
            return grow(decoding)
        if not (scheduler.in_flight or scheduler.transfers.unsettled):
            lengths.pop(0)
        return False

    wrap_scheduler(llm, "_extend_kv", grow_unless_full)


def snapshot_answers(llm, interval=3):
    """Snapshot every answer as it is written, as happens to a chat's that has stop strings."""

    def add_with_interval(scheduler, add, sequence):
        sequence.request = replace(sequence.request, snapshot_interval=interval)
        add(sequence)

    wrap_scheduler(llm, "add", add_with_interval)


def record_encodings(llm):
    """Return a list that gains an item each time that the encoder runs."""
    calls = []
    worker_of(llm).model.decoder.encoder.register_forward_hook(lambda *_: calls.append(1))
    return calls


# A model that is built from its config, with no weights


def build(config, overrides=None, image_settings=None):
    """`config` is a dict, or the folder that holds it."""
    config = config if isinstance(config, dict) else read_json(config / "config.json")
    return build_model(config, overrides or {}, images=ImageOptions(lambda: image_settings))


def count_parameters(model):
    return sum(prod(weight.shape) for weight in weights_of(model.decoder))


def summary(config, **overrides):
    """Everything about a model that its config decides, in a form that can be compared."""
    model = build(config, overrides)
    decoder, angles = model.decoder, model.decoder.rope_angles
    return {
        "weights": [(weight.segments, weight.shape) for weight in weights_of(decoder)],
        "layers": [
            [getattr(layer, setting, None) for setting in ("config", "eps", "input_scale")]
            for layer in decoder.modules()
        ],
        "logit_scale": decoder.logit_scale,
        "rope": angles and (angles.frequencies.tolist(), angles.magnitude),
        "residual_dtype": decoder.residual_dtype,
        "max_length": model.max_length,
    }
