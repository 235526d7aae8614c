"""The arguments of `serve` and `run-batch`, beyond the engine's.

The flag table has checked each value. What is left is checked here, before the model loads.
"""

from dataclasses import dataclass, field
from typing import Any

from stateline.config import checks
from stateline.errors import InvalidArgumentError
from stateline.parsers import REASONING_PARSERS, TOOL_PARSERS

# transformers would take these as its own arguments, and not as a template's variables.
_RESERVED = {"chat_template", "conversation", "return_assistant_tokens_mask", "tokenize", "tools"}


@dataclass
class ServerArgs:
    """The flags that shape replies."""

    served_model_name: list[str]
    lora_modules: list[dict[str, str]] = field(default_factory=list)
    chat_template: str | None = None
    enable_auto_tool_choice: bool = False
    tool_call_parser: str | None = None
    reasoning_parser: str | None = None
    default_chat_template_kwargs: dict[str, Any] = field(default_factory=dict)
    allowed_media_domains: list[str] = field(default_factory=list)
    allowed_local_media_path: str | None = None
    max_logprobs: int | None = 20
    max_queued_sequences: int = 8192
    scheduling_policy: str = "fcfs"
    enable_force_include_usage: bool = False
    enable_log_requests: bool = False
    max_log_len: int | None = None

    def __post_init__(self) -> None:
        if self.tool_call_parser is not None or self.enable_auto_tool_choice:
            checks.one_of("--tool-call-parser", self.tool_call_parser, TOOL_PARSERS)
        if self.reasoning_parser is not None:
            checks.one_of("--reasoning-parser", self.reasoning_parser, REASONING_PARSERS)
        check_template_variables(
            "--default-chat-template-kwargs", self.default_chat_template_kwargs
        )


@dataclass
class HttpArgs:
    """The flags that say where the server listens, whom it answers, and how much it logs."""

    host: str = "127.0.0.1"
    port: int = 8000
    api_key: list[str] = field(default_factory=list)
    api_server_count: int | None = None  # by default, one for each replica
    shutdown_timeout: float = 30
    log_level: str = "INFO"
    root_path: str = ""
    disable_fastapi_docs: bool = False
    ssl_certfile: str | None = None
    ssl_keyfile: str | None = None
    ssl_ca_certs: str | None = None
    ssl_cert_reqs: int = 0
    ssl_ciphers: str | None = None
    allowed_origins: list[str] = field(default_factory=list)
    allowed_methods: list[str] = field(default_factory=lambda: ["*"])
    allowed_headers: list[str] = field(default_factory=lambda: ["*"])
    allow_credentials: bool = False


def check_template_variables(name: str, variables: dict[str, Any]) -> None:
    if reserved := _RESERVED.intersection(variables):
        raise InvalidArgumentError(f"{name} can't set {min(reserved)!r}.")
