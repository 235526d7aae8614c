"""Runs a verification: the plain engine, then its variants, and last the reference.

Each is gone from memory before the next one loads.
"""

from collections.abc import Mapping, Sequence
from dataclasses import replace
from functools import partial
from math import prod

import torch

from stateline.config.arguments import Settings
from stateline.config.engine import EngineConfig
from stateline.console import logger
from stateline.errors import ModelLoadError, NotEnoughMemoryError
from stateline.frontend.prompts import tokenize_prompts
from stateline.frontend.tokenization.tokenizer import Tokenizer
from stateline.frontend.tokenization.tokenizer_files import load_tokenizer
from stateline.layers.experts import Experts
from stateline.layers.weight import weights_of
from stateline.loading.checkpoint import join_quantized, read_checkpoint
from stateline.loading.configured import build_configured
from stateline.loading.files import ModelFiles
from stateline.models import Model
from stateline.protocol.worker_messages import ModelFacts
from stateline.quantization.stored import StoredTensor
from stateline.tools.verify import features, transformers_reference
from stateline.tools.verify.cases import LENGTHS, make_cases
from stateline.tools.verify.findings import Report
from stateline.tools.verify.judge import Judge, check_of_layers
from stateline.tools.verify.own_reference import OwnReference
from stateline.tools.verify.probe import Case, Probe, release_memory
from stateline.tools.verify.reference import IncomparableError, Reference, compare
from stateline.tools.verify.taps import Taps
from stateline.tools.verify.translation import translate_config
from stateline.worker.startup.device import free_bytes
from stateline.worker.startup.sizing import readable

_HEADROOM = 1.15  # of a reference's weights, for its activations


def verify(
    settings: Settings,
    prompts: Sequence[object] = (),
    images: Sequence[object] = (),
    *,
    max_tokens: int = 32,
    against: Mapping[str, EngineConfig] | None = None,
) -> Report:
    """Compare an engine with a reference, layer by layer, and with itself under each feature."""
    config = settings.engine
    files = ModelFiles.open(config.model, config.revision, config.download_dir)
    model = build_configured(replace(config, speculative_config=None), files)  # its shapes alone
    if config.uses_draft_head:  # refuse a config without one before any engine starts
        build_configured(config, files)
    tokenizer = find_tokenizer(settings, files)
    own = tokenize_prompts(prompts, tokenizer)
    longest = max([*LENGTHS, *(len(prompt.token_ids) for prompt in own)]) + len(images) + 2
    whole = max(config.max_num_batched_tokens or 0, features.BATCH * max(LENGTHS), longest)
    plain = replace(features.plainest(config), max_num_batched_tokens=whole)

    logger.info("Running each prompt alone, whole and cold")
    with Probe(plain) as probe:
        facts, precision = probe.facts, probe.precision
        cases = make_cases(own, images, probe.inputs.preprocessor, tokenizer, max_tokens)
        traces = [probe.tapped(case) for case in cases]
        variants = list(features.on_the_same_engine(probe, cases))
    variants += features.on_other_engines(config, plain, facts, cases)
    variants += features.against(against or {}, cases)

    if facts.text_only_because:  # only the weights may have shown that there is no tower
        model = build_configured(replace(config, speculative_config=None), files, has_tower=False)
    report = Report(config.model, f"{facts.architecture} in {precision} on {facts.device_name}")
    has_experts = any(isinstance(layer, Experts) for layer in model.decoder.modules())
    judge = Judge(traces, precision, has_experts, tokenizer)
    precisions = sorted({precision, *map(judge.precision_for, variants)})
    try:
        reference = _choose_reference(config, files, model, facts, cases)
        comparison = compare(reference, cases, traces, precisions)
    except (IncomparableError, NotEnoughMemoryError) as error:
        return replace(report, obstacle=str(error))
    layers = judge.layers(comparison, Taps(model.decoder).kinds)
    checks = [check_of_layers(layers), judge.against_reference(comparison)]
    checks += [judge.against_itself(variant, comparison) for variant in variants]
    return replace(
        report,
        reference=reference.name,
        corrections=list(reference.corrections),
        layers=layers,
        checks=checks,
    )


def find_tokenizer(settings: Settings, files: ModelFiles) -> Tokenizer | None:
    try:
        return None if settings.skip_tokenizer_init else load_tokenizer(settings, files)
    except ModelLoadError as error:
        if settings.tokenizer or settings.tokenizer_revision:
            raise
        logger.info("%s. The built-in prompts are random tokens.", str(error).partition(". ")[0])
        return None


def _choose_reference(
    config: EngineConfig, files: ModelFiles, model: Model, facts: ModelFacts, cases: Sequence[Case]
) -> Reference:
    translated = translate_config(files.config, config.hf_overrides)
    weights = weights_of(model.decoder)
    devices = [facts.device.partition(":")[0], "cpu"]
    if config.load_format == "dummy":
        why, devices = "the weights are random", devices[:1]  # another device would draw others
    elif not transformers_reference.knows(translated.get("model_type")):
        why = "transformers has no such model"
    else:
        unpacked = sum(prod(weight.shape) for weight in weights) * torch.float32.itemsize
        try:
            device = _first_with_room(devices, unpacked)
        except IncomparableError:
            if not model.quant_config:
                raise
            why = "the unpacked weights fit in no device's memory"
        else:
            tensors = partial(_list_tensors, model, files, config.load_format)
            return transformers_reference.TransformersReference(
                files, translated, tensors, device, model.ignores, config.mm_processor_kwargs
            )
    longest = max(len(prompt.token_ids) + length for prompt, length in cases)
    device = _first_with_room(devices, sum(weight.nbytes(torch.float32) for weight in weights))
    return OwnReference(config, device, longest, why)


def _list_tensors(model: Model, files: ModelFiles, load_format: str) -> list[StoredTensor]:
    return join_quantized(model, read_checkpoint(model, files, load_format), files.name)


def _first_with_room(devices: Sequence[str], weight_bytes: int) -> str:
    needed = _HEADROOM * weight_bytes
    release_memory()
    for device in devices:
        if needed < free_bytes(torch.device(device)):
            return device
    raise IncomparableError(
        f"The reference needs {readable(needed)} in float32, and no device has that free. Use a "
        "machine with more memory."
    )
