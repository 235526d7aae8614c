"""Compiles the kernels of published models for a GPU that need not be present, and prints JSON.

    python -m tests.kernels.published_shapes CAPABILITY DTYPE PATTERN CONFIG_FILE...

Each model runs at its full width on the meta device, in every dtype of state and KV,
and its launches are recorded. Launches that differ only in how many tiles there are, or where, are
compiled once.
PATTERN chooses the kernels, by a name such as "mamba2_decode.decode float32".
"""

import json
import multiprocessing
import sys
from contextlib import suppress
from dataclasses import replace
from fnmatch import fnmatch
from pathlib import Path

import torch
import triton
from torch import nn

from stateline.cache.layout import lay_out
from stateline.cache.specs import FOLDED
from stateline.config.engine import MOST_DRAFTS
from stateline.errors import ModelLoadError
from stateline.kernels import Arena, Context
from stateline.kernels.state_format import arena_dtypes
from stateline.kernels.triton import TritonKernels
from stateline.layers.weight import weights_of
from stateline.loading.files import read_json
from stateline.models import build_model
from stateline.models.base.model import ImageOptions
from stateline.protocol.worker_messages import PrefillChunk, SchedulerOutput
from stateline.worker.forward_pass import ForwardPass
from stateline.worker.input_batch import InputBatch
from stateline.worker.startup.device import dtype_name
from tests.kernels.cross_compile import pretend_gpu

META = torch.device("meta")
STATE_DTYPES = (torch.float32, torch.float16, torch.bfloat16)
ROWS = [2**power for power in range(10, -1, -1)]  # each configuration serves some power of two

# Constants that count tiles or turns of a loop. Only a loop of one turn compiles differently.
COUNTS = {"HEADS", "STRIPS"}
# Constants that place tiles. Only their alignment, which decides how tiles load, matters.
STRIDES = {"OUTPUTS", "DEPTH", "WIDTH", "CHANNELS"}
# Constants that only go into an address or a mask.
IGNORED = {"STATE_PAGES", "PAGE_BYTES", "PAGE_TOKENS", "RING", "ENTRIES", "WHOLE_WIDTH", "GROUPS"}
IGNORED |= {"H", "G", "QH", "KH", "VH", "KV_HEADS", "CHOICES_TO_A_ROW", "DT_STRIDE", "BETA_STRIDE"}
IGNORED_IN = {
    "attend_single_token": {"TOKENS", "QUERY_LEN"},  # QUERIES is the tile that they fill
    "merge_splits": {"QUERY_LEN"},
    "_gemv": {"OUTPUTS"},
    "_fp8_gemv": {"ROWS"},
    "_skinny_gemm": {"ROWS"},
}

launches = {}  # by signature: the model, a name, the kernel, its arguments and its options


def signature(kernel, arguments):
    """All of a launch that decides its tiles, and so its shared memory."""
    ignored = IGNORED | IGNORED_IN.get(kernel.__name__, set())
    variables = {parameter.name for parameter in kernel.params if not parameter.is_constexpr}
    parts = {}
    for name, value in arguments.items():
        if name in variables:
            parts[name] = getattr(value, "dtype", type(value))
        elif name in ignored:
            continue
        elif name in COUNTS:
            parts[name] = value > 1
        elif name in STRIDES or name.endswith("_STRIDE"):
            parts[name] = value % 8 == 0
        else:
            parts[name] = value
    return kernel, frozenset(parts.items())


def build(config):
    """A format that can't be loaded still has its shapes checked, in 16 bits."""
    images = ImageOptions(read_settings=dict)  # the published ones
    with suppress(ModelLoadError):
        return build_model(config, {}, images=images)
    plain = {key: value for key, value in config.items() if key != "quantization_config"}
    return build_model(plain, {}, images=images)


def allocate(decoder, dtype):
    for weight in weights_of(decoder):
        weight.allocate(META, dtype)
        weight.finish_loading()
    decoder.to(META)


def drop_repeated_blocks(decoder):
    def kind(block):
        return tuple((w.shape, getattr(w, "method", None)) for w in weights_of(block))

    decoder.blocks = nn.ModuleList({kind(block): block for block in decoder.blocks}.values())


def with_tiles_of(decoder, layout):
    """The whole model's layout, without the dropped blocks' tiles, whose views are slow to make."""
    own = [spec for spec in decoder.memory_specs() if spec in layout.tiles]
    kept = {FOLDED, *own, *(spec.scales for spec in own)}
    return replace(layout, tiles={spec: at for spec, at in layout.tiles.items() if spec in kept})


def prompt(tokens):
    return [PrefillChunk(0, 0, [0] * tokens, True, [], 0)]


def steps(drafts):
    if drafts:
        widths = range(drafts + 1, 1, -1)
        return [
            SchedulerOutput(decode_rows=[0] * n, query_len=width)
            for width in widths
            for n in (512, 1)
        ]
    return [SchedulerOutput(decode_rows=[0] * n) for n in ROWS] + [
        SchedulerOutput(chunks=prompt(tokens)) for tokens in (8192, 64)
    ]


def run_model(config, dtype):
    decoder, kernels = build(config).decoder, TritonKernels()
    specs = decoder.memory_specs()
    drop_repeated_blocks(decoder)
    allocate(decoder, dtype)
    if encoder := decoder.encoder:
        given = encoder.largest_input()
        data = {name: torch.from_numpy(array).to(META) for name, array in given.data.items()}
        encoder(data, given.length, Context(kernels))
    recurrent = any(getattr(spec, "precision", None) == "state" for spec in specs)
    eight_bits = torch.int8 if any(getattr(spec, "allows_int8", 0) for spec in specs) else dtype
    formats = [(state_dtype, False) for state_dtype in (STATE_DTYPES if recurrent else [dtype])]
    for state_dtype, fp8_kv in (*formats, (eight_bits, True)):
        dtypes = arena_dtypes(dtype, state_dtype, fp8_kv)
        for drafts in (0, MOST_DRAFTS):
            layout = lay_out(specs, {name: of.itemsize for name, of in dtypes.items()}, drafts)
            arena = Arena(
                with_tiles_of(decoder, layout), 1, 1, 8192, dtypes, META, 8192 if encoder else 0
            )
            forward = ForwardPass(decoder, kernels, arena)
            for step in steps(drafts):
                hidden = forward.run(InputBatch(step))
    decoder.logits(hidden[:1], Context(kernels))


def record(path, dtype, pattern):
    def record_launch(kernel, *args, grid, warmup, **options):
        arguments = dict(zip(kernel.arg_names, args, strict=False)) | options
        name = f"{kernel.__module__.rpartition('.')[2]}.{kernel.__name__}"
        if "states" in arguments:
            name += f" {dtype_name(arguments['states'].dtype)}"
        if fnmatch(name, pattern):
            launches.setdefault(signature(kernel, arguments), (path, name, kernel, args, options))

    launch, triton.JITFunction.run = triton.JITFunction.run, record_launch
    run_model(read_json(Path(path)), dtype)
    triton.JITFunction.run = launch


def compile_launch(index):
    path, name, kernel, args, options = list(launches.values())[index]
    metadata = kernel.run(*args, grid=(1,), warmup=True, **options).metadata
    return {
        "config": path,
        "name": name,
        "shared": metadata.shared,
        "tensor_memory": metadata.tmem_size or 0,
    }


def main(capability, dtype, pattern, *paths):
    pretend_gpu(int(capability))
    with torch.inference_mode():
        for path in paths:
            record(path, getattr(torch, dtype), pattern)
    # Forked, so that the workers have the launches.
    with multiprocessing.get_context("fork").Pool() as pool:
        print(json.dumps(pool.map(compile_launch, range(len(launches)), chunksize=1)))


if __name__ == "__main__":
    main(*sys.argv[1:])
