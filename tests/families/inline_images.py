"""Qwen3.5 with its vision tower. Without a processor's config, it is among the DeltaNet models."""

from functools import partial

from tests.families import Family
from tests.qwen_images import image_oracle, image_prompts, write_seeing_qwen

WRITERS = {
    "qwen3_5_images": partial(write_seeing_qwen, "qwen3_5"),
    # When bfloat16 tips a near-tie, one expert in six changes, and a short prompt's mean survives.
    "qwen3_5_moe_images": partial(write_seeing_qwen, "qwen3_5_moe", num_experts_per_tok=6),
}
FAMILIES = [Family(kind, write, image_oracle, image_prompts) for kind, write in WRITERS.items()]
