"""A new request waits for whole steps, so a server's steps must be short on few cores too."""

import pytest

from stateline.config.engine import EngineConfig

pytest.importorskip("zmq")
pytest.importorskip("msgspec")


@pytest.mark.parametrize(("threads", "tokens"), [(1, 128), (8, 512), (96, 1024)])
def test_a_cpus_budget_follows_its_threads(monkeypatch, threads, tokens):
    from stateline.engine.client.core_process import _streaming_token_budget

    monkeypatch.setattr("torch.get_num_threads", lambda: threads)
    assert _streaming_token_budget(EngineConfig("model", device="cpu")) == tokens


def test_a_server_with_no_gpu_of_its_own_may_drive_rays():
    from stateline.engine.client.core_process import _streaming_token_budget

    assert (
        _streaming_token_budget(EngineConfig("model", distributed_executor_backend="ray")) == 1536
    )
