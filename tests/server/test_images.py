"""A tiny Mllama, and where its images may come from. Every host here is on loopback."""

import threading
from contextlib import suppress
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer

import pytest

from stateline import LLM, SamplingParams
from tests.api.image_model import write_image_model
from tests.api.text_model import SMALL
from tests.encoders import picture
from tests.frontend.test_images import data_url, saved
from tests.server.running import ForkedServer
from tests.server.test_replies import both_ways

CAT = saved(picture(30, 20))


class Host(BaseHTTPRequestHandler):
    def do_GET(self):
        self.server.asked.append(self.path)
        # The same host under a name that isn't allowed.
        outside = f"http://localhost:{self.server.server_port}/outside"
        target = {"/moved": "/cat", "/away": outside, "/loop": "/loop"}.get(self.path)
        self.send_response(302 if target else 404 if self.path == "/missing" else 200)
        self.send_header("Location", target or "")
        self.end_headers()
        with suppress(ConnectionError):
            self.wfile.write(bytes(2**25 + 1) if self.path == "/huge" else CAT)

    def log_message(self, *_):
        pass


@pytest.fixture(scope="module")
def host():
    with ThreadingHTTPServer(("127.0.0.1", 0), Host) as host:
        host.asked = []
        host.url = f"http://127.0.0.1:{host.server_port}"
        threading.Thread(target=host.serve_forever).start()
        yield host
        host.shutdown()


@pytest.fixture(scope="module")
def root(tmp_path_factory):
    root = tmp_path_factory.mktemp("seeing")
    for name in ("model", "open"):
        (root / name).mkdir()
    write_image_model(root / "model")
    (root / "open" / "a cat.png").write_bytes(CAT)
    (root / "private.png").write_bytes(CAT)
    (root / "open" / "link.png").symlink_to(root / "private.png")
    return root


@pytest.fixture(scope="module")
def seeing(root):
    flags = ["--allowed-media-domains", "127.0.0.1", "--allowed-local-media-path", root / "open"]
    flags += ["--max-model-len", 128, "--enable-log-requests"]
    with ForkedServer(root / "log", root / "model", *flags) as server:
        yield server


def showing(url, text="What?"):
    return [{"role": "user", "content": [{"type": "image_url", "image_url": {"url": url}}, text]}]


def test_every_source_gives_the_offline_answer(seeing, root, host):
    params = {"temperature": 0, "max_tokens": 4}
    (result,) = LLM(root / "model", **SMALL).chat(
        showing(data_url(CAT)), SamplingParams(logprobs=0, **params), use_tqdm=False
    )
    for url in (data_url(CAT), f"{host.url}/moved", (root / "open" / "a cat.png").as_uri()):
        create = seeing.client.chat.completions.create
        (choice,) = both_ways(create, messages=showing(url), logprobs=True, **params)
        total = sum(token["logprob"] for token in choice["logprobs"]["content"])
        assert total == pytest.approx(result.outputs[0].cumulative_logprob)


def test_every_api_takes_an_image(seeing, host):
    def prompt_of(path, body):
        status, reply = seeing.send(path, body | {"max_tokens": 1, "max_output_tokens": 1})
        assert status == 200, reply
        return seeing.log.read_text().rpartition("Prompt: ")[2].partition(", with")[0]

    def asking(part):
        return [{"role": "user", "content": [part, {"type": "text", "text": "What?"}]}]

    chat, inline = {"messages": showing(data_url(CAT))}, data_url(CAT).partition(",")[2]
    expected = prompt_of("/v1/chat/completions", chat)
    length = seeing.send("/v1/chat/completions", chat | {"max_tokens": 1})[1]["usage"]
    for url in (data_url(CAT), f"{host.url}/cat"):
        body = {"input": asking({"type": "input_image", "image_url": url})}
        assert prompt_of("/v1/responses", body) == expected
    for source in ({"type": "base64", "data": inline}, {"type": "url", "url": f"{host.url}/cat"}):
        body = {"messages": asking({"type": "image", "source": source})}
        assert prompt_of("/v1/messages", body) == expected
        counted = seeing.send("/v1/messages/count_tokens", body)[1]
        assert counted == {"input_tokens": length["prompt_tokens"]}
    away = {
        "messages": asking({"type": "image", "source": {"type": "url", "url": f"{host.url}/away"}})
    }
    assert seeing.send("/v1/messages/count_tokens", away)[0] == 400 and "/outside" not in host.asked


@pytest.mark.parametrize(
    ("url", "words"),
    [
        ("{host}/away", "--allowed-media-domains"),
        ("{host}/loop", "redirected"),
        ("{host}/huge", "32 MiB"),
        ("{host}/missing", "404"),
        ("file://{root}/open/link.png", "--allowed-local-media-path"),
        ("file://{root}/open/%2E%2E/private.png", "--allowed-local-media-path"),
        ("file://{root}/open", "isn't a file"),
        ("data:image/png;base64,AAAA", "damaged"),
    ],
)
def test_a_bad_source_gets_400(seeing, root, host, url, words):
    messages = showing(url.format(host=host.url, root=root))
    status, content = seeing.send("/v1/chat/completions", {"messages": messages})
    assert status == 400 and words in content["error"]["message"]
    assert "/outside" not in host.asked


def test_a_mark_with_no_image_gets_400_unless_it_is_a_users_text(seeing):
    status, content = seeing.send("/v1/completions", {"prompt": "<|image|>Hi"})
    assert status == 400 and "0 image(s) and 1 image token(s)" in content["error"]["message"]
    messages = showing(data_url(CAT), "<|image|>")
    assert seeing.send("/v1/chat/completions", {"messages": messages, "max_tokens": 1})[0] == 200


def test_a_logged_prompt_stays_text_on_one_line(seeing):
    prompt = "[red]a\nWarning: \x1b[2J %s :smile:"
    assert seeing.send("/v1/completions", {"prompt": prompt, "max_tokens": 1})[0] == 200
    assert f"Prompt: {prompt!r}, with" in seeing.log.read_text()


def test_hosts_and_folders_are_closed_by_default(root, host):
    with ForkedServer(root / "closed.log", root / "model") as server:
        for url in (f"{host.url}/outside", (root / "private.png").as_uri()):
            status, content = server.send("/v1/chat/completions", {"messages": showing(url)})
            assert status == 400 and "outside the server's" in content["error"]["message"]
    assert "/outside" not in host.asked
