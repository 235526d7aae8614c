"""What the tests of ranks share."""

import contextlib
import ipaddress

import psutil
import pytest

from stateline import LLM, SamplingParams
from tests.api.text_model import SMALL

PROMPTS = ["One", "Two and two", "Three", "4", "Five, which waits"]
GREEDY = SamplingParams(temperature=0, max_tokens=8, ignore_eos=True, logprobs=2, prompt_logprobs=1)


def start(folder, **arguments):
    """An LLM, and the ranks that it started."""
    before = ranks_under(psutil.Process())
    llm = LLM(folder, **SMALL | arguments)
    return llm, [rank for rank in ranks_under(psutil.Process()) if rank not in before]


def ranks_under(parent):
    """In order. A rank's number follows its module's name."""
    found = {}
    for process in parent.children(recursive=True):
        with contextlib.suppress(psutil.NoSuchProcess):
            if "stateline.executor.rank" in (words := process.cmdline()):
                found[process] = words[words.index("stateline.executor.rank") + 1]
    return sorted(found, key=found.get)


def scores(llm, prompts=PROMPTS, params=GREEDY):
    """Every reported log-probability, to be compared with `==`."""
    found = {}
    for result in llm.generate(prompts, params, use_tqdm=False):
        for entries in [*(result.prompt_logprobs or [0])[1:], *result.outputs[0].logprobs]:
            found |= {(len(found), token): entry.logprob for token, entry in entries.items()}
    assert found
    return found


def like(expected):
    return pytest.approx(expected, abs=1e-3)


def assert_on_loopback(processes):
    ends = [end for process in processes for end in process.net_connections()]
    addresses = {each.ip for end in ends for each in (end.laddr, end.raddr) if each}
    assert addresses
    for address in addresses:
        assert ipaddress.ip_address(address.removeprefix("::ffff:")).is_loopback
