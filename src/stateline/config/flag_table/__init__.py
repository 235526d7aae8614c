"""The table of every flag of vLLM 0.36's `serve`, and every argument of its `LLM`.

The command line, `LLM` and docs/flags.md all come from it. To obey a flag, move its name from
`refused_flags` to a row of `engine_flags` or `server_flags`, and run `make docs`.
"""

from collections.abc import Callable, Mapping
from typing import Any

from stateline.config.flag_table.engine_flags import ENGINE_FLAGS
from stateline.config.flag_table.ignored_flags import IGNORED_FLAGS
from stateline.config.flag_table.kinds import Flag, Ignored, Obeyed, Refused, ignored, refused
from stateline.config.flag_table.refused_flags import REFUSED_FLAGS
from stateline.config.flag_table.server_flags import HTTP_FLAGS, SERVICE_FLAGS
from stateline.console import logger
from stateline.errors import UnsupportedArgumentError

UNOBEYED_FLAGS: dict[str, Flag] = {**IGNORED_FLAGS, **REFUSED_FLAGS}
FLAGS: dict[str, Flag] = {**UNOBEYED_FLAGS, **ENGINE_FLAGS, **SERVICE_FLAGS, **HTTP_FLAGS}

# The server's flags that vLLM's `LLM` takes too.
OFFLINE_FLAGS: dict[str, Flag] = {
    "chat_template": SERVICE_FLAGS["chat_template"],
    "max_logprobs": SERVICE_FLAGS["max_logprobs"],
    **ignored(
        "only the server reads it",
        switches="disable_log_requests enable_log_requests",
        values="allowed_local_media_path api_server_count shutdown_timeout",
        lists="allowed_media_domains served_model_name",
    ),
    **ignored('a program sets the level of the logger "stateline"', values="log_level"),
    **ignored("offline, priorities are always obeyed", values="scheduling_policy"),
    **refused(
        "offline, output isn't parsed",
        "To let a model think before structured output, set its think_block",
        values="reasoning_parser",
    ),
}
LLM_ARGUMENTS: dict[str, Flag] = {**UNOBEYED_FLAGS, **ENGINE_FLAGS, **OFFLINE_FLAGS}

SHORT_FLAGS = {
    "-O": "optimization_level",
    "-ac": "attention_config",
    "-asc": "api_server_count",
    "-cc": "compilation_config",
    "-dc": "diffusion_config",
    "-dcp": "decode_context_parallel_size",
    "-dp": "data_parallel_size",
    "-dpa": "data_parallel_address",
    "-dpb": "data_parallel_backend",
    "-dpe": "data_parallel_external_lb",
    "-dph": "data_parallel_hybrid_lb",
    "-dpl": "data_parallel_size_local",
    "-dpm": "data_parallel_multi_port_external_lb",
    "-dpn": "data_parallel_rank",
    "-dpp": "data_parallel_rpc_port",
    "-dpr": "data_parallel_start_rank",
    "-ep": "enable_expert_parallel",
    "-n": "nnodes",
    "-pcp": "prefill_context_parallel_size",
    "-pp": "pipeline_parallel_size",
    "-q": "quantization",
    "-r": "node_rank",
    "-sc": "speculative_config",
    "-tp": "tensor_parallel_size",
    "--device-memory-utilization": "gpu_memory_utilization",
}


def as_flag(name: str) -> str:
    return "--" + name.replace("_", "-")


def check_flags(
    given: Mapping[str, object], table: Mapping[str, Flag], spell: Callable[[str], str] = str
) -> dict[str, Any]:
    """Return the obeyed flags' checked values. Log the ignored flags, and raise for a refused one.

    `None` asks for a flag's default. No message here quotes a value, which may be a secret.
    """
    obeyed = {}
    for name, value in given.items():
        if value is None:
            continue
        match table[name]:
            case Obeyed() as flag if (choice := _plain_choice(value)) in flag.ignored_values:
                logger.warning("%s has no effect: %s is vLLM's own.", spell(name), choice)
            case Obeyed() as flag:
                obeyed[name] = flag.check(spell(name), value)
            case Ignored() as flag:
                logger.warning("%s has no effect: %s.", spell(name), flag.reason)
            case Refused() as flag if not flag.accepts(value):
                _refuse_unless_harmless(spell(name), flag, value)
    return obeyed


def _plain_choice(value: object) -> str:
    return str(getattr(value, "name", value)).lower()  # vLLM also takes a member of an enum


def _refuse_unless_harmless(name: str, flag: Refused, value: object) -> None:
    if isinstance(value, Mapping) and value.keys() <= set(flag.harmless_keys):
        logger.warning("%s has no effect: %s.", name, flag.reason)
        return
    choices = " or ".join(map(repr, flag.accepted))
    verdict = f"can only be {choices}" if choices else "isn't supported"
    raise UnsupportedArgumentError(f"{name} {verdict}: {flag.reason}. {flag.remedy}.")
