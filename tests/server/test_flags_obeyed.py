"""One server, with the flags of a deployment behind TLS and a proxy."""

import http.client
import json
import re
import shlex
import shutil
import socket
import ssl
import subprocess

import pytest

from tests.server.forking import ForkedCommand
from tests.server.running import KEY, ON_CPU, rest_of, run_in_process, wait_until

ORIGIN = "https://app.example"
CHAT = {"messages": [{"role": "user", "content": "Hi"}], "return_prompt_text": True}
FLAGS = f"""
    --port 0 --api-key {KEY} --root-path proxy/ --allowed-origins '["{ORIGIN}"]'
    --allowed-methods POST --disable-fastapi-docs --ssl-cert-reqs 2
    --chat-template '{{{{ messages[0].content }}}} {{{{ mood }}}} {{{{ enable_thinking }}}}'
    --default-chat-template-kwargs '{{"mood": "calm", "enable_thinking": false}}'
    --override-generation-config '{{"max_new_tokens": 3, "temperature": 0}}'
    --enable-force-include-usage --enable-log-requests --max-log-len 4 --max-logprobs -1
    --scheduling-policy priority --max-model-len 64 --max-num-seqs 2
"""


class SecureServer:
    def __init__(self, port, certificate, log):
        self.port, self.certificate, self.log = port, certificate, log
        self.context = ssl.create_default_context(cafile=certificate)
        self.context.load_cert_chain(certificate)

    def send(self, path, body=None, method=None, context=None, **headers):
        """Return the response, with its body as `text`."""
        connection = http.client.HTTPSConnection(
            "127.0.0.1", self.port, context=context or self.context, timeout=120
        )
        headers = {name.replace("_", "-"): value for name, value in headers.items()}
        headers.setdefault("authorization", f"Bearer {KEY}")
        method = method or ("POST" if body else "GET")
        connection.request(method, path, body and json.dumps(body), headers)
        response = connection.getresponse()
        response.text = response.read().decode()
        connection.close()
        return response

    def post(self, path, **body):
        return json.loads(self.send(path, body).text)


@pytest.fixture(scope="module")
def secure(folder, tmp_path_factory):
    """One self-signed file is the server's certificate, the client's, and their authority."""
    if not shutil.which("openssl"):
        pytest.skip("needs the openssl command")
    scratch = tmp_path_factory.mktemp("secure")
    request = (
        "openssl req -x509 -newkey ec -pkeyopt ec_paramgen_curve:prime256v1 -nodes -days 1 "
        "-subj /CN=test -addext subjectAltName=IP:127.0.0.1 -keyout key -out cert"
    )
    subprocess.run(request.split(), cwd=scratch, check=True, capture_output=True)
    key, cert, both, log = (scratch / name for name in ("key", "cert", "both", "log"))
    both.write_text(cert.read_text() + key.read_text())
    files = ["--ssl-certfile", cert, "--ssl-keyfile", key, "--ssl-ca-certs", cert]
    process = ForkedCommand(["serve", folder, *ON_CPU, *shlex.split(FLAGS), *files], log)

    def announced():
        assert process.poll() is None, log.read_text()
        return re.search(r"Serving on https://127.0.0.1:(\d+)\n", log.read_text())

    try:
        yield SecureServer(int(wait_until(announced, 600)[1]), both, log)
        assert "Traceback" not in log.read_text()
    finally:
        process.kill()
        process.wait()


def test_a_client_needs_a_certificate(secure):
    assert secure.send("/health").status == 200
    with pytest.raises(OSError):
        secure.send("/health", context=ssl.create_default_context(cafile=secure.certificate))


def test_a_broken_request_gets_its_error_over_tls(secure):
    plain = socket.create_connection(("127.0.0.1", secure.port))
    connection = secure.context.wrap_socket(plain, server_hostname="127.0.0.1")
    connection.sendall(b"nonsense\r\n\r\n")
    with connection:
        assert connection.recv(1000).startswith(b"HTTP/1.1 400")


@pytest.mark.parametrize(
    ("flags", "complaint"),
    [
        (["--ssl-keyfile", __file__], "need --ssl-certfile"),
        (["--ssl-certfile", __file__], "must be a certificate"),
        (["--ssl-certfile", __file__, "--ssl-cert-reqs", 2], "needs --ssl-ca-certs"),
    ],
)
def test_bad_tls_flags_are_refused_before_the_model_loads(tmp_path, capsys, flags, complaint):
    assert run_in_process("serve", tmp_path, "--port", 0, *flags) == 1
    assert complaint in capsys.readouterr().err


def test_only_the_named_origin_and_method_are_allowed(secure):
    def preflight(origin, method):
        asked = {"origin": origin, "access_control_request_method": method, "authorization": ""}
        return secure.send("/v1/completions", method="OPTIONS", **asked).status

    assert preflight(ORIGIN, "POST") == 200
    assert preflight(ORIGIN, "PUT") == preflight("https://other.example", "POST") == 400
    refusal = secure.send("/v1/models", origin=ORIGIN, authorization="")
    assert (refusal.status, refusal.headers["access-control-allow-origin"]) == (401, ORIGIN)


def test_cors_is_off_unless_asked_for(server):
    with socket.create_connection(("127.0.0.1", server.port)) as connection:
        head = f"GET /health HTTP/1.1\r\nOrigin: {ORIGIN}\r\nConnection: close\r\n\r\n"
        connection.sendall(head.encode())
        reply = rest_of(connection)
    assert b" 200 " in reply and b"access-control" not in reply.lower()


@pytest.mark.parametrize("prefix", ["", "/proxy"])
def test_routes_answer_with_and_without_the_root_path(secure, prefix):
    assert secure.send(f"{prefix}/v1/models").status == 200
    assert secure.send(f"{prefix}/v1/models", authorization="").status == 401
    assert secure.send(f"{prefix}/health", authorization="").status == 200
    assert secure.send(f"{prefix}/openapi.json").status == 404


@pytest.mark.parametrize(
    ("own", "prompt"),
    [
        ({}, "Hi calm False"),
        ({"chat_template_kwargs": {"mood": "wry"}}, "Hi wry False"),
        ({"reasoning_effort": "high"}, "Hi calm True"),
    ],
)
def test_a_request_overrides_the_default_template_variables(secure, own, prompt):
    assert secure.post("/v1/chat/completions", **CHAT, **own)["prompt_text"] == prompt
    assert secure.post("/tokenize", **CHAT, **own)["count"] == len(prompt)


def test_the_operators_generation_config_is_a_default_and_a_limit(secure):
    body = {"prompt": "Hi", "ignore_eos": True, "return_token_ids": True}
    default, long, greedy = (
        secure.post("/v1/completions", **body, **own)["choices"][0]["token_ids"]
        for own in ({}, {"max_tokens": 20}, {"temperature": 0, "logprobs": 30})
    )
    assert len(default) == 3 and default == long == greedy


def test_usage_is_forced_and_the_log_is_cut(secure):
    stream = secure.send("/v1/completions", {"prompt": "abcdefgh", "stream": True}).text
    chunks = [json.loads(it) for it in re.findall(r"^data: ({.*)$", stream, re.MULTILINE)]
    assert chunks[-1]["choices"] == [] and all(chunk["usage"]["total_tokens"] for chunk in chunks)
    assert "Prompt: 'abcd'," in secure.log.read_text()


def test_a_priority_needs_the_operators_consent(secure, server):
    assert secure.send("/v1/completions", {"prompt": "Hi", "priority": -3}).status == 200
    assert secure.send("/v1/completions", {"prompt": "Hi", "priority": 2**63}).status == 400
    status, reply = server.send("/v1/completions", {"prompt": "Hi", "priority": -3})
    assert (status, reply["error"]["param"]) == (400, "priority")


def test_a_request_bans_words_and_allows_tokens(secure):
    bans = {"allowed_token_ids": [97, 98], "bad_words": ["aa"], "logit_bias": {97: 100}}
    assert secure.post("/v1/completions", prompt="Hi", **bans)["choices"][0]["text"] == "aba"


def test_a_message_that_the_operators_limit_ends_has_not_filled_the_context(secure):
    reply = secure.post("/v1/messages", **CHAT, max_tokens=32_000, ignore_eos=True)
    assert (reply["stop_reason"], reply["usage"]["output_tokens"]) == ("max_tokens", 3)
