import math
from dataclasses import fields
from pathlib import Path

import pytest
import torch

from stateline import LLM, InvalidArgumentError, UnsupportedArgumentError
from stateline.config.arguments import ARGUMENTS, FIXED, check_arguments
from stateline.config.engine import EngineConfig
from tests.api.text_model import SMALL


@pytest.mark.parametrize(
    ("name", "harmless", "refused"),
    [
        ("enable_chunked_prefill", True, False),
        ("speculative_config", None, {"method": "eagle"}),
        ("data_parallel_size", 1, 2),
        ("limit_mm_per_prompt", {"video": 0}, {"video": 1}),
        ("mm_processor_kwargs", None, {"do_resize": False}),
        ("kv_cache_dtype", "auto", "fp8"),
        ("mamba_cache_dtype", "auto", "float32"),
        ("tokenizer_mode", "auto", "slow"),
        ("trust_remote_code", True, "yes"),
        ("disable_custom_all_reduce", True, "yes"),
    ],
)
def test_an_argument_may_only_ask_for_what_happens(tmp_path, name, harmless, refused):
    assert check_arguments("model", {name: harmless}) == check_arguments("model", {})
    with pytest.raises(UnsupportedArgumentError, match=name):
        LLM(tmp_path, **{name: refused})


@pytest.mark.parametrize(
    ("name", "value"),
    [
        ("dtype", "int8"),
        ("dtype", torch.float64),
        ("mamba_ssm_cache_dtype", "fp8"),
        ("load_format", "gguf"),
        ("device", "tpu"),
        ("kernels", "cutlass"),
        ("attention_backend", "FLASHINFER"),
        ("limit_mm_per_prompt", {"image": -1}),
        ("limit_mm_per_prompt", 4),
        ("seed", 0.5),
        ("max_model_len", 0),
        ("max_model_len", -2),
        ("max_num_seqs", "8"),
        ("max_num_batched_tokens", True),
        ("gpu_memory_utilization", 1.5),
        ("gpu_memory_utilization", math.nan),
        ("kv_cache_memory_bytes", -1),
        ("enforce_eager", "no"),
        ("hf_overrides", "{}"),
        ("tokenizer", ""),
        ("max_model_length", 8),
        ("enable_prefix_caching", "yes"),
        ("tensor_parallel_size", 0),
        ("pipeline_parallel_size", 1.5),
        ("distributed_executor_backend", "external_launcher"),
        ("quantization", "quark"),
        ("cpu_offload_gb", -1),
    ],
)
def test_a_bad_argument_is_refused_by_name(tmp_path, name, value):
    with pytest.raises(InvalidArgumentError, match=name):
        LLM(tmp_path, **{name: value})


def test_a_length_of_minus_one_is_the_default():
    assert check_arguments("model", {"max_model_len": -1}) == check_arguments("model", {})


@pytest.mark.parametrize("name", ["revision", "tokenizer_revision"])
def test_a_revision_of_a_folder_gets_one_warning(text_model, caplog, name):
    LLM(text_model, **SMALL, **{name: "v2"})
    (warning,) = [record.message for record in caplog.records if record.levelname == "WARNING"]
    assert warning.startswith(f"{name}='v2' has no effect")


def test_a_tokenizer_is_not_both_named_and_skipped(tmp_path):
    with pytest.raises(InvalidArgumentError, match="Leave one out"):
        LLM(tmp_path, tokenizer=tmp_path, skip_tokenizer_init=True)


@pytest.mark.parametrize(
    ("spelling", "dtype"),
    [("half", "float16"), ("float", "float32"), (torch.bfloat16, "bfloat16"), (None, "auto")],
)
def test_dtypes_have_vllms_spellings(spelling, dtype):
    settings = check_arguments(Path("folder"), {"dtype": spelling})
    assert settings.engine == EngineConfig("folder", dtype=dtype)


@pytest.mark.parametrize(
    ("spelling", "backend"),
    [
        ("FLASH_ATTN", "flash_attn"),
        ("XFORMERS", "xformers"),
        ("TRITON_ATTN", "triton"),
        ("TORCH_SDPA", "torch"),
        ("triton", "triton"),
    ],
)
def test_attention_backends_have_vllms_spellings(spelling, backend):
    settings = check_arguments("model", {"attention_backend": spelling})
    assert settings.engine.attention_backend == backend


def test_every_engine_setting_is_an_argument():
    assert check_arguments("model", {"limit_mm_per_prompt": {"image": 3}}).engine.max_images == 3
    assert {field.name for field in fields(EngineConfig)} <= {"model", "max_images", *ARGUMENTS}


def test_every_argument_is_in_the_manual():
    manual = (Path(__file__).parents[2] / "docs" / "api.md").read_text()
    assert [name for name in [*ARGUMENTS, *FIXED] if f"`{name}`" not in manual] == []
