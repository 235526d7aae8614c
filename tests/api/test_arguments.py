import math

import pytest
import torch

from stateline import LLM, InvalidArgumentError, UnsupportedArgumentError
from tests.api.text_model import SMALL
from tests.frontend.tiny_model import llm_in


@pytest.fixture
def facts_with(tmp_path):
    return lambda **arguments: llm_in(tmp_path, skip_tokenizer_init=True, **arguments).facts


@pytest.mark.parametrize(
    ("name", "harmless", "refused"),
    [
        ("speculative_config", None, {"method": "eagle"}),
        ("data_parallel_size", 1, 2),
        ("limit_mm_per_prompt", {"video": 0}, {"video": 1}),
        ("limit_mm_per_prompt", {"video": {"count": 0}}, {"video": {"count": 1, "num_frames": 8}}),
        ("mm_processor_kwargs", None, {"do_resize": False}),
        ("mamba_cache_dtype", "auto", "float32"),
        ("tokenizer_mode", "auto", "slow"),
        ("enable_lora_embedding_modules", False, True),
        ("structured_outputs_config", {"backend": "xgrammar"}, {"disable_any_whitespace": True}),
    ],
)
def test_an_argument_may_only_ask_for_what_happens(tmp_path, facts_with, name, harmless, refused):
    assert facts_with(**{name: harmless}) == facts_with()
    with pytest.raises(UnsupportedArgumentError, match=name):
        LLM(tmp_path, **{name: refused})


@pytest.mark.parametrize(
    ("name", "value"),
    [
        ("dtype", "int8"),
        ("dtype", torch.float64),
        ("mamba_ssm_cache_dtype", "fp8"),
        ("kv_cache_dtype", "fp8_e5m2"),
        ("load_format", "gguf"),
        ("device", "tpu"),
        ("kernels", "cutlass"),
        ("attention_backend", "FLASH"),
        ("limit_mm_per_prompt", {"image": -1}),
        ("limit_mm_per_prompt", {"image": {"cuont": 1}}),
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
        ("distributed_executor_backend", "torchrun"),
        ("quantization", "quark"),
        ("cpu_offload_gb", -1),
    ],
)
def test_a_bad_argument_is_refused_by_name(tmp_path, name, value):
    with pytest.raises(InvalidArgumentError, match=name):
        LLM(tmp_path, **{name: value})


def test_a_length_of_minus_one_is_the_default(facts_with):
    assert facts_with(max_model_len=-1) == facts_with()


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
    [("half", "float16"), ("float", "float32"), (torch.bfloat16, "bfloat16"), (None, "float32")],
)
def test_dtypes_have_vllms_spellings(facts_with, spelling, dtype):
    assert facts_with(dtype=spelling).dtype == dtype


@pytest.mark.parametrize(
    ("spelling", "backend"),
    [
        ("FLASH_ATTN", "flash_attn"),
        ("XFORMERS", "xformers"),
        ("TRITON_ATTN", "triton"),
        ("triton", "triton"),
    ],
)
def test_attention_backends_have_vllms_spellings(facts_with, spelling, backend):
    """PyTorch's kernels on a CPU refuse these, by the name that they were taken for."""
    with pytest.raises(InvalidArgumentError, match=f"attention_backend='{backend}' needs"):
        facts_with(attention_backend=spelling, kernels="torch")


def test_torch_sdpa_is_the_torch_backend(facts_with):
    assert facts_with(attention_backend="TORCH_SDPA") == facts_with(attention_backend="torch")
