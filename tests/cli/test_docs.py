"""The manual's examples run, and its reference is whole."""

import dataclasses
import re
import shlex
from pathlib import Path

import pandas as pd

import layerbench as package
from layerbench.conf import schema
from layerbench.harness.compose import composer_for
from layerbench.harness.expand import expand
from layerbench.reports.table import COLUMNS
from support.runs import QUICKLY, SMALL, write

ROOT = Path(__file__).parents[2]


def blocks(page, language):
    return re.findall(rf"```{language}\n(.*?)```", (ROOT / page).read_text(), re.DOTALL)


def commands(page):
    lines = "".join(blocks(page, "sh")).splitlines()
    return [shlex.split(line, comments=True)[1:] for line in lines if line.startswith("layerbench run")]


def test_the_worked_implementation_is_verified_and_timed(layerbench):
    page = "docs/own-implementation.md"
    write(".", "my_rnn.py", *blocks(page, "python"))
    write("mine", "impl/my_rnn.yaml", *blocks(page, "yaml"))
    for out, command in zip("ab", commands(page), strict=True):
        assert layerbench(*command, *SMALL, *QUICKLY, f"out={out}").code == 0
    rows = pd.concat(pd.read_csv(f"{out}/results.csv") for out in "ab")
    assert sorted(rows.impl) == ["custom", "custom", "my_rnn", "scan"]
    assert set(rows.status) == {"ok"}


def test_the_commands_and_sweeps_in_the_manual_have_no_invalid_case(layerbench):
    for name, text in zip(("decoder", "sizes"), blocks("docs/sweeps.md", "yaml"), strict=True):
        write("mine", f"sweep/{name}.yaml", text)
    assert len(expand(["sweep=sizes"], ["mine"]).cases) == 4
    write(".", "shapes.csv", *blocks("docs/sweeps.md", "csv"))
    for kind, header in re.findall(r"\| `deepbench_(\w+)` \| `(.*?)`", (ROOT / "docs/sweeps.md").read_text()):
        row = re.sub(r"\b(?!cell)\w+", "1", header).replace("cell", "vanilla")
        write(".", f"{kind}_train_problems.csv", f"{header}\n{row}\n")
    for command in (*commands("README.md"), *commands("docs/sweeps.md")):
        result = layerbench(*command, "--dry-run")
        assert result.code == 0, result.err
        assert "invalid" not in result.out


def test_the_python_example_runs(capsys):
    exec(*blocks("docs/sweeps.md", "python"), {})
    assert "NaN" not in capsys.readouterr().out


def test_the_reference_lists_every_key_column_and_public_name():
    groups = [("", schema.RunSchema), ("timing.", schema.TimingSchema)]
    groups += [("workload.", workload) for workload in schema.WORKLOADS.values()]
    keys = {prefix + field.name for prefix, group in groups for field in dataclasses.fields(group)}
    keys |= {f"impl.{f.name}" for impl in schema.ImplSchema.__subclasses__() for f in dataclasses.fields(impl)}
    names = {*keys, *COLUMNS, *package.__all__, *composer_for(()).options("impl")}
    listed = set(re.findall(r"`([\w.]+)[`(]", (ROOT / "docs/reference.md").read_text()))
    assert names - listed == {"timing", "impl._target_", "impl.frameworks"} - listed
