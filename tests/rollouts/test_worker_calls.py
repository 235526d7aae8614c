"""`collective_rpc` and extensions, with the workers in this process, in others, or a launcher's."""

import subprocess
import sys
from importlib import import_module
from pathlib import Path
from types import SimpleNamespace

import pytest
import torch

from stateline import (
    LLM,
    AsyncLLM,
    EngineDeadError,
    EngineUnavailableError,
    InvalidArgumentError,
    ModelLoadError,
    WorkerCallError,
)
from tests.engine.parity import make_llm
from tests.parallel.threads import split_llm
from tests.rollouts.trainer import (
    answers,
    assert_answers_as,
    direct_model,
    perturbed,
    reload,
    tensors_of,
)

EXTENSIONS = "tests.rollouts.extension"
ROOT = Path(__file__).parents[2]


def test_an_extensions_methods_and_functions_get_the_worker(old, new):
    llm = make_llm(old, worker_extension_cls=f"{EXTENSIONS}.Trainer")
    assert llm.collective_rpc("describe", args=("Hi",)) == [{"text": "Hi 0 cpu", "tensor": None}]
    assert llm.collective_rpc(lambda worker, by: worker.rank + by, kwargs={"by": 2}) == [2]
    answers(llm)
    llm.collective_rpc("receive", args=[new / "model.safetensors"])
    assert_answers_as(llm, new)
    for name in ("_private", "execute_model", "__init__", "setup.config"):
        with pytest.raises(InvalidArgumentError, match="one of 'reload_weights', 'describe'"):
            llm.collective_rpc(name)


@pytest.mark.parametrize(
    ("name", "message"),
    [("Absent", "can't be imported"), ("time", "isn't a class"), ("Clashing", "'execute_model'")],
)
def test_a_bad_extension_is_refused(new, name, message):
    with pytest.raises(InvalidArgumentError, match=message):
        make_llm(new, worker_extension_cls=f"{EXTENSIONS}.{name}")


def test_an_update_that_reaches_only_one_rank_stops_the_engine_until_it_is_whole(old, new):
    llm = split_llm(old, worker_extension_cls=f"{EXTENSIONS}.Trainer")
    with pytest.raises(FileNotFoundError):
        llm.collective_rpc("receive_on_the_first", args=[new / "model.safetensors"])
    with pytest.raises(EngineUnavailableError, match="failed halfway"):
        answers(llm)
    reload(llm, weights_path=new)
    with pytest.raises(InvalidArgumentError):  # a failure that changes nothing stops nothing
        llm.collective_rpc("absent")
    assert_answers_as(llm, new)


@pytest.mark.slow
def test_ranks_in_other_processes_take_tensors_and_survive_errors(old, new):
    extension = {"worker_extension_cls": f"{EXTENSIONS}.Trainer", "enable_sleep_mode": True}
    llm = LLM(old, device="cpu", skip_tokenizer_init=True, tensor_parallel_size=2, **extension)
    for tensor in torch.randn(3, 2).bfloat16().T, torch.tensor(1), torch.empty(0, 2):
        results = llm.collective_rpc("describe", args=["Hi"], kwargs={"tensor": tensor})
        assert [result["text"] for result in results] == ["Hi 0 cpu", "Hi 1 cpu"]
        torch.testing.assert_close(results[1]["tensor"], tensor, rtol=0, atol=0)
    for call, error, message in [
        (lambda: llm.collective_rpc(print), InvalidArgumentError, "another process"),
        (lambda: llm.collective_rpc("give_an_object"), InvalidArgumentError, "another process"),
        (lambda: direct_model(llm), InvalidArgumentError, "in other processes"),
        (lambda: reload(llm, weights_iterator={"x": tensor}), ModelLoadError, "no weight 'x'"),
    ]:
        with pytest.raises(error, match=message):
            call()
    assert_answers_as(llm, old)

    with pytest.raises(WorkerCallError, match=r"ConnectionError\('the trainer has gone'\)"):
        llm.collective_rpc("receive", args=[new / "model.safetensors", 3])
    with pytest.raises(EngineUnavailableError, match="failed halfway"):
        answers(llm)
    llm.sleep(level=2)
    llm.wake_up()
    reload(llm, weights_iterator=(pair for pair in tensors_of(new).items()))
    assert_answers_as(llm, new)

    with pytest.raises(EngineDeadError, match=r"timeout of 0\.2 seconds"):
        llm.collective_rpc("wait", timeout=0.2, args=[60])


def test_an_external_launcher_needs_its_processes_and_an_offline_engine(new, monkeypatch):
    backend = {"distributed_executor_backend": "external_launcher"}
    assert_answers_as(make_llm(new, **backend), new)
    with pytest.raises(InvalidArgumentError, match="is for LLM"):
        AsyncLLM(new, **backend)
    for size, message in [("", "WORLD_SIZE must be set"), ("3", "Start a multiple of 2")]:
        monkeypatch.setenv("WORLD_SIZE", size)
        with pytest.raises(InvalidArgumentError, match=message):
            make_llm(new, tensor_parallel_size=2, **backend)


@pytest.mark.slow
def test_a_launchers_processes_share_models_and_agree(checkpoint, tmp_path):
    old = perturbed(new := checkpoint("bamba"), tmp_path / "old")
    command = [sys.executable, "-m", "tests.rollouts.launched", old, new, tmp_path / "store"]
    processes = [subprocess.Popen([*command, str(rank), "4"], cwd=ROOT) for rank in range(4)]
    try:
        assert [process.wait(900) for process in processes] == [0] * 4
    finally:
        for process in processes:
            process.kill()


def test_the_opt_in_package_sends_weights_in_this_process_only(old, new, monkeypatch):
    monkeypatch.syspath_prepend(ROOT / "stateline-as-vllm")
    transfer = import_module("stateline_as_vllm.weight_transfer")
    llm = make_llm(old, weight_transfer_config={"backend": "inproc"})
    transfer.InprocTrainerWeightTransferEngine.trainer_init(
        transfer.InprocTrainerInitInfo(rank=0),
        client=transfer.LLMWeightSyncClient(llm),
        source=SimpleNamespace(iter_full=tensors_of(new).items),
    ).send_weights()
    assert_answers_as(llm, new)
    with pytest.raises(InvalidArgumentError, match="vllm_mode='colocate'"):
        transfer.NCCLTrainerWeightTransferEngine.trainer_init()
    with pytest.raises(InvalidArgumentError, match="weight_transfer_config can only be"):
        make_llm(old, weight_transfer_config={"backend": "nccl"})
