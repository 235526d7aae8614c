import pytest

from tests.api.text_model import write_text_model
from tests.frontend.tiny_tokenizers import CHAT_TEMPLATE
from tests.server.running import LONG, Server
from tests.server.scripted import ScriptedServer


@pytest.fixture(scope="package", autouse=True)
def _needs_the_servers_packages():
    for name in ("fastapi", "msgspec", "zmq"):
        pytest.importorskip(name)


@pytest.fixture(scope="package")
def folder(checkpoint, tmp_path_factory):
    return write_text_model(checkpoint("bamba"), tmp_path_factory.mktemp("served"))


@pytest.fixture(scope="package")
def server(folder, tmp_path_factory):
    """A tiny hybrid. Its template opens a think block if `thinks` is set."""
    scratch = tmp_path_factory.mktemp("server")
    template = scratch / "template.jinja"
    thinking = "<think>{% if not thinks %}</think>{% endif %}"
    history = "{% for m in messages %}{% for c in m.tool_calls %}{{ c.function.arguments.city }}"
    effort = "{% if reasoning_effort %}{{ reasoning_effort }} {{ enable_thinking }}"
    effort += "{{ ' low' * low_effort }}{% endif %}"
    template.write_text(history + "{% endfor %}{% endfor %}" + effort + CHAT_TEMPLATE + thinking)
    flags = (
        "--served-model-name tiny alias org/alias --max_num_seqs 4 --max-queued-sequences 12 "
        "--swap-space 4 "
        "--disable-log-requests --enable-auto-tool-choice --tool-call-parser hermes "
        "--reasoning-parser qwen3 --mamba-cache-mode align -tp 1 --uvicorn-log-level info "
        "--disable-uvicorn-access-log --enable-prompt-tokens-details "
        "--enable-tokenizer-info-endpoint"
    )
    with Server(scratch / "log", folder, *flags.split(), *LONG, "--chat-template", template) as it:
        yield it
        assert "Traceback" not in it.log.read_text()


@pytest.fixture(scope="package")
def _scripted(tmp_path_factory):
    with ScriptedServer(tmp_path_factory.mktemp("scripted"), flags=["--max-model-len", 8192]) as it:
        yield it
        assert "Traceback" not in it.log.read_text()


@pytest.fixture
def scripted(_scripted):
    """A tiny hybrid that says what it is told to, with nothing left of another test's script."""
    _scripted.will_say()
    return _scripted
