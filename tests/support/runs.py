"""Small, quick cases for tests of the harness and the command line."""

import time
from pathlib import Path

import psutil

SMALL = ["workload.seq_length=8", "workload.batch_size=4", "workload.hidden_size=16"]
QUICKLY = ["device=cpu", "timing.processes=1", "timing.budget_s=0.005"]


def stand_in(name, **options):
    """The overrides that choose a class of support/stand_ins.py."""
    return [f"impl._target_=support.stand_ins.{name}", *(f"+impl.{key}={value}" for key, value in options.items())]


def write(folder, name, text):
    path = Path(folder, name)
    path.parent.mkdir(parents=True, exist_ok=True)
    path.write_text(text)
    return str(folder)


def entries(diary):
    """The words of each line that a stand-in wrote."""
    return [line.split() for line in diary.read_text().splitlines()] if diary.exists() else []


def eventually(condition, seconds=30):
    deadline = time.monotonic() + seconds
    while not condition() and time.monotonic() < deadline:
        time.sleep(0.02)
    return condition()


def is_running(pid):
    try:
        return psutil.Process(int(pid)).status() != psutil.STATUS_ZOMBIE
    except psutil.NoSuchProcess:
        return False
