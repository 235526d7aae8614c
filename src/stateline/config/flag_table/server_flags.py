"""The flags that only the server obeys. `ServerArgs` and `HttpArgs` hold their values."""

from functools import partial

from stateline.config import checks
from stateline.config.engine import MOST_REPLICAS
from stateline.config.flag_table.kinds import Obeyed
from stateline.config.lora_arguments import check_lora_modules


def _root_path(name: str, value: object) -> str:
    return f"/{str(value).strip('/')}".rstrip("/")


def _log_level(name: str, value: object) -> str:
    levels = ("DEBUG", "INFO", "WARNING", "ERROR", "CRITICAL")
    return checks.one_of(name, str(value).upper(), levels)


# They shape replies, so `run-batch` takes them too.
SERVICE_FLAGS = {
    "served_model_name": Obeyed(
        checks.texts, list[str], "The names that requests may give the model."
    ),
    "lora_modules": Obeyed(
        check_lora_modules, list[str], "Adapters that requests may name, as NAME=PATH or JSON."
    ),
    "chat_template": Obeyed(checks.template, str, "A chat template's file, or its text."),
    "default_chat_template_kwargs": Obeyed(
        checks.mapping, dict, "The template's variables, unless a request sets them."
    ),
    "enable_auto_tool_choice": Obeyed(checks.flag, bool, "Let the model choose tools."),
    "tool_call_parser": Obeyed(checks.text, str, "The format of tool calls, such as hermes."),
    "reasoning_parser": Obeyed(checks.text, str, "The format of reasoning, such as qwen3."),
    "allowed_media_domains": Obeyed(
        checks.texts, list[str], "The hosts that images may come from."
    ),
    "allowed_local_media_path": Obeyed(checks.folder, str, "The folder that file: URLs may read."),
    "max_logprobs": Obeyed(
        checks.limit, int, "The most log-probabilities at a position, or -1 for no limit."
    ),
    "max_queued_sequences": Obeyed(
        partial(checks.integer, low=1), int, "The most sequences that run or wait."
    ),
    "scheduling_policy": Obeyed(
        partial(checks.one_of, choices=("fcfs", "priority")),
        str,
        "fcfs, or priority to let requests set one.",
    ),
    "enable_force_include_usage": Obeyed(
        checks.flag, bool, "Put usage in every chunk of a stream."
    ),
    "enable_log_requests": Obeyed(checks.flag, bool, "Log every request, with its prompt."),
    "max_log_len": Obeyed(checks.limit, int, "The most characters or ids of a logged prompt."),
}

HTTP_FLAGS = {
    "host": Obeyed(checks.text, str, "The address to listen on."),
    "port": Obeyed(partial(checks.integer, low=0, high=65535), int, "0 takes any free port."),
    "api_key": Obeyed(checks.texts, list[str], "The keys to accept."),
    "api_server_count": Obeyed(
        partial(checks.integer, low=1, high=MOST_REPLICAS),
        int,
        "The frontend processes. The default is one for each replica.",
    ),
    "shutdown_timeout": Obeyed(
        partial(checks.number, low=0), float, "Seconds that open requests get after SIGTERM."
    ),
    "log_level": Obeyed(_log_level, str, "DEBUG, INFO, WARNING, ERROR or CRITICAL."),
    "root_path": Obeyed(_root_path, str, "A prefix that a proxy puts before every route."),
    "disable_fastapi_docs": Obeyed(checks.flag, bool, "Don't serve /openapi.json."),
    "ssl_certfile": Obeyed(checks.text, str, "The certificate's file, which turns on TLS."),
    "ssl_keyfile": Obeyed(checks.text, str, "The private key's file."),
    "ssl_ca_certs": Obeyed(checks.text, str, "The authorities that sign clients' certificates."),
    "ssl_cert_reqs": Obeyed(
        partial(checks.integer, low=0, high=2),
        int,
        "A client's certificate is ignored (0), optional (1) or required (2).",
    ),
    "ssl_ciphers": Obeyed(checks.text, str, "OpenSSL's list of ciphers, for TLS 1.2."),
    "allowed_origins": Obeyed(
        checks.texts, list[str], "The origins that browsers may call from (CORS)."
    ),
    "allowed_methods": Obeyed(checks.texts, list[str], "The methods that those origins may use."),
    "allowed_headers": Obeyed(checks.texts, list[str], "The headers that those origins may send."),
    "allow_credentials": Obeyed(checks.flag, bool, "Let those origins send credentials."),
}
