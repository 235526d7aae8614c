"""Replaces a loaded model's weights in place, and knows whether the model is whole."""

import os
from collections import defaultdict
from collections.abc import Collection, Iterable, Iterator, Mapping
from contextlib import contextmanager
from functools import cached_property

import torch
from torch import Tensor

from stateline.config import checks
from stateline.config.engine import EngineConfig
from stateline.console import logger
from stateline.errors import EngineUnavailableError, ModelLoadError
from stateline.kernels import Kernels
from stateline.layers.weight import Weight, weights_of
from stateline.loading import zeros
from stateline.loading.files import ModelFiles
from stateline.loading.kv_scales import update_kv_scales
from stateline.loading.loader import open_checkpoint
from stateline.loading.matching import match_tensors, some_of
from stateline.loading.named_tensors import match_named_tensors
from stateline.models import Model
from stateline.quantization.stored import StoredTensor

NamedTensors = Iterable[tuple[str, Tensor]] | Mapping[str, Tensor]


class WeightUpdater:
    """Copies new values to the addresses that CUDA graphs hold, sharded and quantized as at first.

    An update may take many calls, and lasts until every trained weight has come or a step runs. If
    it fails halfway, the weights that it hadn't reached are `missing`.
    """

    def __init__(
        self, model: Model, files: ModelFiles, config: EngineConfig, kernels: Kernels
    ) -> None:
        self.model, self.files, self.config, self.kernels = model, files, config, kernels
        self.epoch = 0  # rises whenever a weight changes
        self.missing: set[str] = set()  # declared names
        self.is_asleep = False
        self._folder: str | os.PathLike[str] | None = None  # the latest that was given
        self._received: set[str] = set()  # the trained weights that this update has replaced
        self._open: set[Weight] = set()  # between `begin_update` and `end_update`

    @cached_property
    def trained_names(self) -> set[str]:
        return {name for name, of in self._targets.items() if self.model.is_trained(of[0][0])}

    def load_weights(self, weights: NamedTensors) -> set[str]:
        """Take some tensors, and return their declared names.

        A list or a dict is checked before any weight changes. An iterator is copied as it goes, so
        its tensors may share a buffer.
        """
        self._require_awake()
        pairs = weights.items() if isinstance(weights, Mapping) else weights
        with self.noting_failure():
            sources = self._in_loadable_formats(
                match_named_tensors(self.model, self._shapes, pairs)
            )
            loaded: set[str] = set()
            for name, source in list(sources) if isinstance(pairs, Collection) else sources:
                if name in loaded:
                    self._check_tied_copy(name, source)
                self._write(name, source)
                loaded.add(name)
        if len(self._received) == len(self.trained_names):
            self.finish()
        return loaded

    def reload_tensors(self, weights: NamedTensors) -> None:
        """Take a whole update at once."""
        self.finish()
        if not (loaded := self.load_weights(weights)):
            raise ModelLoadError("weights_iterator holds none of the model's weights.")
        self.finish()
        if unchanged := sorted(self.trained_names - loaded):
            logger.warning(f"The update leaves out {len(unchanged)} weights: {some_of(unchanged)}.")

    def reload_folder(self, folder: str | os.PathLike[str] | None) -> None:
        """Take a checkpoint, by default the latest. All is checked before a weight changes."""
        self._require_awake()
        self.finish()
        # It is kept even if it fails here. It may load on another rank, and they must agree.
        self._folder = folder = self._folder if folder is None else folder
        model, files, load_format = self.model, self.files, self.config.load_format
        if folder is not None:
            files = ModelFiles.open(checks.folder("weights_path", folder), None, None)
        if folder is not None or load_format == "dummy":
            load_format = "auto"
        stored = open_checkpoint(model, files, load_format, needs_draft_head=False)
        matched = match_tensors(model, stored, files.name, needs_draft_head=False)
        sources = dict(self._in_loadable_formats(matched.items()))
        with self.noting_failure(), torch.inference_mode():
            self.epoch += 1
            update_kv_scales(model, stored, files.name)
            for weight in weights_of(model.decoder):
                if weight.optional:
                    weight.data.zero_()
            for name, source in sources.items():
                self._write(name, source, is_in_file=True)
        self.finish()

    def describe_missing(self) -> str | None:
        return f"{len(self.missing)}: {some_of(sorted(self.missing))}" if self.missing else None

    def discard(self) -> None:
        """Note that the trained weights have lost their values."""
        self.epoch += 1
        self.missing |= self.trained_names

    def finish(self) -> None:
        """End the update, and lay its weights out for the kernels. A step must call this first."""
        self._received.clear()
        while self._open:
            weight = self._open.pop()
            with self._changing(weight.segments.keys() - self.missing):
                weight.end_update(self.kernels)

    @contextmanager
    def noting_failure(self) -> Iterator[None]:
        """If the block raises in the middle of an update, the rest of the weights are missing."""
        try:
            yield
        except BaseException:
            if self._received:
                self.require_rest()
            raise

    def require_rest(self) -> None:
        """Note that an update has failed: the trained weights that haven't come are missing."""
        self.missing |= self.trained_names - self._received

    @cached_property
    def _targets(self) -> dict[str, list[tuple[Weight, int]]]:
        """For each declared name, on every rank: its weights, and its first row in each."""
        targets = defaultdict(list)
        for weight in dict.fromkeys((*weights_of(self.model.decoder), *self.model.elsewhere)):
            for name, first_row, _ in weight.stored_rows():
                targets[name].append((weight, first_row))
        return dict(targets)

    @cached_property
    def _shapes(self) -> dict[str, tuple[int, ...]]:
        return {name: of[0][0].stored_shape(name) for name, of in self._targets.items()}

    def _require_awake(self) -> None:
        if self.is_asleep:
            raise EngineUnavailableError(
                "The weights are asleep. Call wake_up(tags=['weights']) before updating them."
            )

    def _in_loadable_formats(
        self, sources: Iterable[tuple[str, StoredTensor]]
    ) -> Iterator[tuple[str, StoredTensor]]:
        for name, source in sources:
            if not all(weight.can_update(name, source.method) for weight, _ in self._targets[name]):
                raise ModelLoadError(
                    f"{source.name} comes in {source.method.name}, which can't replace it in "
                    "place. Send it quantized as it first was, with the same groups and the same "
                    "activation order, or start a new engine."
                )
            yield name, source

    def _write(self, name: str, source: StoredTensor, is_in_file: bool = False) -> None:
        self.epoch += 1
        with self._changing({name}):
            held = [(weight, first) for weight, first in self._targets[name] if len(weight.shard)]
            tensors = source.read_all() if held else {}
            for weight, first_row in held:
                if weight not in self._open:
                    with self._changing(weight.segments.keys() - self.missing):
                        weight.begin_update(self.kernels)
                        self._open.add(weight)
                weight.load(name, first_row, source.method, tensors)
                if is_in_file:
                    pieces = [index for index, _ in weight.pieces(first_row, source.shape[0])]
                    zeros.check_matrix(source, tensors["weight"], pieces)
        if name in self.trained_names:
            self._received.add(name)

    def _check_tied_copy(self, name: str, source: StoredTensor) -> None:
        """Refuse a head that differs from the embedding which has just come, or the reverse."""
        table = self.model.decoder.embedding
        if name not in table.segments or table not in self._open:
            return
        values = source.method.dequantize(source.read_all(), table.data.dtype)
        for given, held in table.pieces(0, len(values)):
            if not torch.equal(values[given].to(table.data), table.data[held]):
                raise ModelLoadError(
                    f"{source.name} differs from a copy that came before it, but this model ties "
                    "its head to its embedding. Start an engine from an untied checkpoint."
                )

    @contextmanager
    def _changing(self, names: set[str]) -> Iterator[None]:
        """If the block is interrupted, even by Ctrl-C, these stay missing."""
        self.missing |= names
        with torch.inference_mode():
            yield
        self.missing -= names
