"""Ranks under Ray: a local one, and two nodes on loopback."""

import socket
import subprocess
import sys
import tempfile
from contextlib import contextmanager
from pathlib import Path

import psutil
import pytest

from stateline import LLM, EngineDeadError, InvalidArgumentError
from stateline.config.engine import EngineConfig
from tests.api.text_model import SMALL
from tests.executor.ranks import GREEDY, assert_on_loopback, like, ranks_under, scores, start
from tests.server import running
from tests.server.running import ENDLESS, LONG, Server, has_ended, rest_of, wait_until
from tests.server.test_replicas import by_replica

pytestmark = pytest.mark.slow
RAY = {"distributed_executor_backend": "ray"}
SMOLLM2 = pytest.param("HuggingFaceTB/SmolLM2-135M-Instruct", marks=pytest.mark.hub, id="smollm2")


@pytest.fixture(scope="module", autouse=True)
def _private_ray():
    """Ray reads these when it is imported. It keeps to loopback, and out of the home folder."""
    with tempfile.TemporaryDirectory() as scratch, pytest.MonkeyPatch.context() as patch:
        patch.delenv("RAY_ADDRESS", raising=False)
        for name, value in {
            "RAY_ENABLE_WINDOWS_OR_OSX_CLUSTER": "0",
            "RAY_USAGE_STATS_ENABLED": "0",
            "RAY_ENABLE_AUTO_CONNECT": "0",
            "RAY_AUTH_TOKEN": "for-tests",
            "RAY_TMPDIR": scratch,
        }.items():
            patch.setenv(name, value)
            patch.setitem(running.ENVIRONMENT, name, value)
        ray = pytest.importorskip("ray")
        patch.setattr(ray._private.ray_constants, "ENABLE_RAY_CLUSTER", False)
        yield


@contextmanager
def two_nodes(cpus, gpus=0):
    """Yields the process that all of the cluster's descend from."""
    command = [sys.executable, Path(__file__).with_name("two_nodes.py"), str(cpus), str(gpus)]
    pipes = dict.fromkeys(["stdin", "stdout"], subprocess.PIPE)
    # No process may ask a name server what its own address is called.
    environment = running.ENVIRONMENT | {
        "CUDA_VISIBLE_DEVICES": "4,5,6",
        "RES_OPTIONS": "attempts:0",
    }
    with (
        subprocess.Popen(command, env=environment, text=True, **pipes) as cluster,
        pytest.MonkeyPatch.context() as patch,
    ):
        address = next(line.split()[1] for line in cluster.stdout if line.startswith("address"))
        patch.setenv("RAY_ADDRESS", address)
        patch.setitem(running.ENVIRONMENT, "RAY_ADDRESS", address)
        yield psutil.Process(cluster.pid)


def test_a_local_ray_keeps_to_loopback_and_ends_with_the_llm(folder):
    before = psutil.Process().children(recursive=True)
    llm, ranks = start(folder, tensor_parallel_size=2, **RAY)
    assert len(ranks) == 2 and scores(llm) == like(scores(LLM(folder, **SMALL)))
    started = set(psutil.Process().children(recursive=True)) - set(before)
    assert_on_loopback(started)
    assert not any("dashboard.py" in " ".join(process.cmdline()) for process in started)
    del llm
    wait_until(lambda: all(map(has_ended, started)))


def test_an_address_with_no_cluster_is_refused(folder, monkeypatch):
    with socket.socket() as unused:
        unused.bind(("127.0.0.1", 0))
        for address in (f"127.0.0.1:{unused.getsockname()[1]}", "ray://127.0.0.1:1", "nonsense"):
            monkeypatch.setenv("RAY_ADDRESS", address)
            with pytest.raises(InvalidArgumentError, match="Can't join the Ray cluster"):
                start(folder, **RAY)


def test_stages_keep_to_a_node_where_they_fit():
    """These GPUs exist only in Ray's books, so no rank is started."""
    from stateline.executor.ray.cluster import RayLauncher, _bundle_sizes

    assert _bundle_sizes(16, 16, [8, 8])[0] == 8 and _bundle_sizes(4, 8, [6, 3]) == [2, 1]
    with two_nodes(cpus=1, gpus=3):
        config = EngineConfig("any", tensor_parallel_size=2, pipeline_parallel_size=2)
        cluster = RayLauncher(config)
        try:
            nodes = [node for node, _ in cluster._get([a.locate.remote() for a in cluster._actors])]
            assert nodes[0] == nodes[1] != nodes[2] == nodes[3]
            gpus = [own.gpu for own in cluster.resources]
            assert sorted(gpus[:2]) == sorted(gpus[2:]) == [0, 1]
            for environment in cluster._environments:
                visible = environment["CUDA_VISIBLE_DEVICES"].split(",")
                assert len(visible) == 2 and set(visible) < set("456")
            with pytest.raises(InvalidArgumentError, match="3 GPUs, but too many of Ray's 6"):
                RayLauncher(EngineConfig("any", pipeline_parallel_size=3))
        finally:
            cluster.release()


class TestAcrossTwoNodes:
    """Each has one CPU, and so one rank."""

    @pytest.fixture(scope="class")
    @classmethod
    def cluster(cls):
        with two_nodes(cpus=1) as cluster:
            yield cluster

    def test_too_few_gpus_are_an_error(self, cluster, folder):
        with pytest.raises(InvalidArgumentError, match="need 2 GPUs, but Ray has 0"):
            start(folder, tensor_parallel_size=2, device="cuda", **RAY)

    @pytest.mark.parametrize(
        ("model", "size"),
        [
            (None, "tensor_parallel_size"),
            (None, "pipeline_parallel_size"),
            pytest.param(*SMOLLM2.values, "pipeline_parallel_size", marks=SMOLLM2.marks),
        ],
    )
    def test_generating(self, cluster, folder, model, size):
        expected = scores(LLM(model or folder, **SMALL))
        llm, ranks = start(model or folder, **{size: 2}, **RAY)
        assert len({rank.parent().ppid() for rank in ranks}) == 2  # the nodes' raylets
        assert scores(llm) == like(expected)
        assert_on_loopback(ranks)
        del llm
        assert all(map(has_ended, ranks))

    @pytest.mark.parametrize("fault", ["rank", "actor", "hang"])
    def test_a_fault_fails_the_call_and_leaves_no_rank(self, cluster, folder, monkeypatch, fault):
        monkeypatch.setenv("STATELINE_STEP_TIMEOUT", "1" if fault == "hang" else "100")
        llm, ranks = start(folder, tensor_parallel_size=2, **RAY)
        ranks[0].suspend()
        if fault != "hang":
            (ranks[1] if fault == "rank" else ranks[1].parent()).kill()
        cause = {
            "rank": "Rank 1 was ended by signal 9",
            "actor": "Rank 1 was lost",
            "hang": "hangs",
        }
        with pytest.raises(EngineDeadError, match=cause[fault]):
            scores(llm)
        wait_until(lambda: all(map(has_ended, ranks)))

    @pytest.mark.parametrize("model", [None, SMOLLM2])
    def test_serving_until_a_rank_is_killed(self, cluster, folder, tmp_path, model):
        model, split = model or folder, "-pp" if model else "-tp"
        expected = LLM(model, **SMALL).generate("One two", GREEDY)[0].outputs[0].text
        flags = [split, 2, "--distributed-executor-backend", "ray", *LONG]
        with Server(tmp_path / "log", model, *flags) as server:
            body = {"prompt": "One two", "temperature": 0, "max_tokens": 8, "ignore_eos": True}
            assert server.send("/v1/completions", body)[1]["choices"][0]["text"] == expected
            request, ranks = server.begin(ENDLESS), ranks_under(cluster)
            server.wait_for(running=1)
            ranks[1].kill()
            assert rest_of(request).startswith(b"HTTP/1.1 503")
            assert server.process.wait(60) == 1
        assert "Rank 1 was ended by signal 9" in server.log.read_text()
        assert len(ranks) == 2 and all(map(has_ended, ranks))

    def test_each_replica_has_a_node_and_dies_alone(self, cluster, folder, tmp_path):
        expected = LLM(folder, **SMALL).generate("One two", GREEDY)[0].outputs[0].text
        body = {"prompt": "One two", "temperature": 0, "max_tokens": 8, "ignore_eos": True}
        with Server(tmp_path / "log", folder, "-dp", 2, "--data-parallel-backend", "ray") as server:
            ranks = ranks_under(cluster)
            assert len({rank.parent().ppid() for rank in ranks}) == 2  # the nodes' raylets
            for salt in "ab":
                _, reply = server.send("/v1/completions", body | {"cache_salt": salt})
                assert reply["choices"][0]["text"] == expected
            wait_until(lambda: by_replica(server, "vllm:generation_tokens_total") == [8, 8])
            ranks[0].parent().kill()
            wait_until(lambda: "1 of 2 go on" in server.log.read_text())
            assert server.send("/v1/completions", body)[1]["choices"][0]["text"] == expected
            server.process.terminate()
            assert server.process.wait(60) == 0
        wait_until(lambda: all(map(has_ended, ranks)))
