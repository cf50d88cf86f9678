"""Shards on a real one-node Slurm. Run as root with LAYERBENCH_TEST_SLURM=1; docs/machines.md says what it needs."""

import os
import tempfile
from pathlib import Path

import pandas as pd
import pytest

from support.runs import SMALL, entries, eventually, is_running
from support.slurm import one_node_slurm, slurm_says
from support.sweeping import gated, sizes, started

pytestmark = [
    pytest.mark.skipif(not os.environ.get("LAYERBENCH_TEST_SLURM"), reason="set LAYERBENCH_TEST_SLURM=1"),
    pytest.mark.xdist_group("slurm"),
]
SLURM = ["hydra/launcher=submitit_slurm", "shards=2"]


@pytest.fixture(scope="module", autouse=True)
def _slurm():
    # Not under pytest's folder, which is too deep for a socket's name.
    with (
        tempfile.TemporaryDirectory() as folder,
        pytest.MonkeyPatch.context() as patch,
        one_node_slurm(Path(folder), patch),
    ):
        yield


def held_job():
    """The job of the second shard, once its last case is held up."""
    assert eventually(lambda: 32 in sizes(), 120)
    return next(job for job in slurm_says("squeue", "-h", "-r", "-o", "%i").split() if job.endswith("_1"))


def preempt(job):
    slurm_says("sbatch", "--partition=urgent", "--cpus-per-task=2", "--output=/dev/null", "--wrap=sleep 1")


def warn_of_the_time_limit(job):
    slurm_says("scancel", "--signal=USR2", job)


@pytest.mark.parametrize("interrupt", [preempt, warn_of_the_time_limit])
def test_an_interrupted_shard_is_queued_again_and_resumes(interrupt):
    with started(*gated("8,16,24,32", held=32), *SLURM) as command:
        job = held_job()
        worker = next(pid for size, pid in entries(Path("diary")) if size == "32")
        interrupt(job)
        assert eventually(lambda: not is_running(worker))
        Path("gate").unlink()
        errors = command.communicate(timeout=300)[1]
    assert (command.returncode, errors) == (0, "")
    assert (sizes().count(16), sizes().count(32)) == (1, 2)
    table = pd.read_csv("my run/results.csv")
    assert sorted(zip(table.hidden_size, table.status, strict=True)) == [(size, "ok") for size in (8, 16, 24, 32)]


def test_a_killed_shard_is_named_and_only_it_is_sent_again(layerbench):
    arguments = [*gated("8,16,24,32", held=32), *SLURM]
    with started(*arguments) as command:
        slurm_says("scancel", "--signal=KILL", held_job())
        errors = command.communicate(timeout=300)[1]
    assert command.returncode == 1
    assert "Shard 1" in errors and "resume=true" in errors
    with started(*arguments, "resume=true") as command:
        assert command.wait(300) == 0
    assert sorted(sizes()) == [8, 16, 24, 32, 32]
    assert len(list(Path("my run/jobs").glob("*_log.out"))) == 3


def test_stopping_the_command_cancels_its_jobs():
    with started(*gated("8,16,24,32", held=32), *SLURM) as command:
        held_job()
        command.terminate()
        assert command.wait(60) == 130
        assert eventually(lambda: not slurm_says("squeue", "-h"), 90)


def test_each_shard_gets_a_gpu_of_its_own(layerbench):
    setup = "hydra.launcher.setup=['printenv CUDA_VISIBLE_DEVICES >> gpus', 'sleep 5']"
    layerbench("run", "-m", *SMALL, "workload.hidden_size=8,16", "impl=scan", *SLURM, setup, "out=run")
    assert sorted(Path("gpus").read_text().split()) == ["0", "1"]
    assert list(pd.read_csv("run/results.csv").device) == ["gpu", "gpu"]


def test_what_slurm_refuses_is_a_usage_error(layerbench):
    result = layerbench("run", *SMALL, "impl=numpy", *SLURM, "hydra.launcher.partition=nowhere")
    assert result.code == 2
    assert "partition" in result.err
