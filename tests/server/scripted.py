"""The real server and a tiny hybrid, whose tokens are forced to be what a test has written."""

import json
from dataclasses import replace
from unittest.mock import patch

import pytest

from stateline import StructuredOutputsParams
from stateline.frontend.input_processor import InputProcessor
from tests.server.forking import ForkedCommand
from tests.server.running import KEY, Server

# Like Qwen's, it opens a think block, and drops the thoughts before the user's last message.
TEMPLATE = (
    "{% set last = namespace(user=0) %}{% for m in messages %}"
    "{% if m.role == 'user' %}{% set last.user = loop.index0 %}{% endif %}{% endfor %}"
    "{% for tool in tools or [] %}{{ tool | tojson }}\n{% endfor %}"
    "{% for m in messages %}<|im_start|>{{ m.role }}:"
    "{% if m.reasoning_content and (loop.index0 > last.user or preserve_thinking) %}"
    "<think>{{ m.reasoning_content }}</think>{% endif %}{{ m.content }}"
    "{% for call in m.tool_calls %}<tool_call>{{ call.function | tojson }}</tool_call>{% endfor %}"
    "<|im_end|>{% endfor %}"
    "{% if add_generation_prompt %}<|im_start|>assistant:{{ 'Be brief.' * (low_effort or 0) }}"
    "<think>{% if enable_thinking is false and not has_no_switch %}</think>{% endif %}{% endif %}"
)
# One token each, so that a call takes fewer steps.
_PHRASES = ['{"name": "', '", "arguments": ', "weather", "function", "parameter"]


def call(name, **arguments):
    """A call, as `TEMPLATE` writes it."""
    return f"<tool_call>{json.dumps({'name': name, 'arguments': arguments})}</tool_call>"


class _ScriptedCommand(ForkedCommand):
    def run(self):
        script, record = self._log.with_name("script"), self._log.with_name("record")
        process = InputProcessor.process

        def process_as_scripted(inputs, prompts, params, *others, **named):
            lines = json.loads(script.read_text())
            if lines:
                grammar = "start: " + " ".join(f"<[{token_id}]>" for token_id in lines[0])
                form = StructuredOutputsParams(grammar=grammar)
                params = replace(params, structured_outputs=form)
            requests = process(inputs, prompts, params, *others, **named)
            script.write_text(json.dumps(lines[1:]))
            with record.open("a") as file:
                print(json.dumps(prompts[0].token_ids), file=file)
            return requests

        with patch.object(InputProcessor, "process", process_as_scripted):
            super().run()


class ScriptedServer(Server):
    """Its model says what `will_say` has queued, and is random after that."""

    def __init__(self, folder, template=TEMPLATE, parser="hermes", flags=()):
        from tests.families import families
        from tests.frontend.tiny_tokenizers import train_chat_tokenizer

        self.tokenizer = tokenizer = train_chat_tokenizer()
        tokenizer.eos_token = "<|eot_id|>" if "<|eot_id|>" in template else "<|im_end|>"
        tokenizer.chat_template = template
        tokenizer.add_tokens(_PHRASES)
        folder.mkdir(exist_ok=True)
        families()["bamba"].write(
            folder,
            num_hidden_layers=2,
            vocab_size=len(tokenizer),
            max_position_embeddings=2**17,
            eos_token_id=tokenizer.eos_token_id,
        )
        tokenizer.save_pretrained(folder)
        self._folder = folder
        self.will_say()
        parsers = ["--enable-auto-tool-choice", "--tool-call-parser", parser]
        parsers += ["--reasoning-parser", "qwen3"] * ("<think>" in template)
        limits = ["--served-model-name", "tiny", "--max-num-seqs", 4]
        super().__init__(folder / "log", folder, *parsers, *limits, *flags)

        import openai

        anthropic = pytest.importorskip("anthropic")
        strictly = {"api_key": KEY, "max_retries": 0, "_strict_response_validation": True}
        self.openai = openai.OpenAI(base_url=f"{self.url}/v1", **strictly)
        self.anthropic = anthropic.Anthropic(base_url=self.url, timeout=600, **strictly)

    def _start(self, arguments):
        return _ScriptedCommand(arguments, self.log)

    def encode(self, text):
        return self.tokenizer.encode(text, add_special_tokens=False)

    def will_say(self, *texts):
        (self._folder / "script").write_text(json.dumps(list(map(self.encode, texts))))
        (self._folder / "record").write_text("")

    @property
    def prompts(self):
        """The token ids of each prompt since `will_say`."""
        return list(map(json.loads, (self._folder / "record").read_text().splitlines()))

    @property
    def last_prompt(self):
        return self.tokenizer.decode(self.prompts[-1])
