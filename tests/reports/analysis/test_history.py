"""Histories of made-up runs."""

import itertools
import re
from dataclasses import replace

import numpy as np
import pytest

from layerbench.harness.records.record import Run
from layerbench.reports.analysis.history import MEMORY, TIME, commit, find_histories, steps_grid
from layerbench.reports.analysis.rows import make_rows
from layerbench.reports.charts.history_chart import figure
from layerbench.reports.charts.styles import styles
from layerbench.reports.output.write import write_report
from support.records import FUSIONS, GPU, HOSTILE, record


def graph(ms=1.0, **keys):
    return record("scan full+graph", float(ms), device="gpu", **keys)


def by_commit(*runs):
    """Each run is a record or a list of them, and its commit is its number."""
    return {
        f"run {n}": [
            replace(one, machine=replace(one.machine, commit=str(n))) for one in (run if type(run) is list else [run])
        ]
        for n, run in enumerate(runs)
    }


def steps(runs):
    found = [step for history in find_histories(make_rows(runs)) for step in history.steps]
    return [(step.figure, commit(step.first), round(step.change.ratio, 1)) for step in found]


@pytest.mark.parametrize(
    ("levels", "expected"),
    [
        ([1, 1.3], [(TIME, "1", 1.3)]),
        ([1, 1, 1.3, 1.3, 1.3], [(TIME, "2", 1.3)]),
        ([1] * 12 + [1.2] * 10 + [0.6] * 8, [(TIME, "12", 1.2), (TIME, "22", 0.5)]),
        ([1] * 20 + [1.5], [(TIME, "20", 1.5)]),
        ([1] * 10 + [1.03] * 10, []),
    ],
)
def test_a_step_is_put_at_the_commit_that_made_it(levels, expected):
    noise = np.random.default_rng(0)
    assert steps(by_commit(*(graph(level * noise.lognormal(0, 0.005)) for level in levels))) == expected


@pytest.mark.parametrize("length", [3, 8, 20])
def test_a_noisy_cpu_seldom_shows_a_step(length):
    noise, template = np.random.default_rng(1), record(ms=[1, 1, 1])

    def drifted():
        level = noise.lognormal(0, 0.1)
        return replace(template, processes=[replace(p, samples_ms=[level]) for p in template.processes])

    assert sum(bool(steps(by_commit(*(drifted() for _ in range(length))))) for _ in range(50)) <= 2


def test_memory_has_steps_too():
    def using(mb):
        one = record(ms=1)
        return replace(one, processes=[replace(process, peak_memory_mb=mb) for process in one.processes])

    assert steps(by_commit(*map(using, (500, 501, 600, 600)))) == [(MEMORY, "2", 1.2)]
    assert steps(by_commit(*map(using, (10, 10, 20, 20)))) == []


def test_different_gpus_never_share_a_line():
    other = replace(GPU, gpu="Another GPU")
    runs = by_commit(graph(1), graph(1), graph(3, machine=other), graph(3, machine=other))
    histories = find_histories(make_rows(runs))
    assert [list(history.commits.values()) for history in histories] == [["0", "1"], ["2", "3"]]
    assert steps(runs) == []


def test_runs_of_one_commit_have_no_history():
    one = replace(graph(1), machine=replace(GPU, commit="abc"))
    assert find_histories(make_rows({"a": [one], "b": [one]})) == []


def test_a_step_names_the_driver_that_changed_with_it():
    runs = by_commit(graph(1), graph(2, machine=replace(GPU, driver="590")))
    ((_, _, what, *figures),) = steps_grid(find_histories(make_rows(runs))).rows
    assert (what, figures) == ("time\ndriver 580.1 → 590", ["1.00 ms", "2.00 ms", "+100%"])


def test_the_chart_breaks_at_a_failure_and_labels_its_step():
    rows = make_rows(by_commit(graph(1), graph(status="wrong"), graph(1), graph(2), graph(2)))
    (history,) = find_histories(rows)
    times = figure(history, styles(rows)).axes[0]
    np.testing.assert_allclose(times.lines[0].get_ydata(), [1, np.nan, 1, 2, 2])
    assert [(text.get_text(), text.xy[0]) for text in times.texts] == [("+100%", 3)]


def test_the_report_has_a_history_in_which_users_text_stays_text(tmp_path):
    hostile = replace(GPU, gpu=HOSTILE)
    runs = by_commit(graph(1, machine=hostile), graph(2, machine=hostile))
    write_report({name: Run(records) for name, records in runs.items()}, tmp_path / "report.html")
    page = (tmp_path / "report.html").read_text()
    assert '<section id="history">' in page and "+100%" in page and "<img src=x" not in page
    assert len(list(tmp_path.glob("charts/*-history.png"))) == 1
    write_report({"run 0": Run(runs["run 0"])}, tmp_path / "report.html")
    assert 'id="history"' not in (tmp_path / "report.html").read_text()
    assert not list(tmp_path.glob("charts/*-history.png"))


def test_the_labels_of_steps_at_one_commit_do_not_overlap():
    rivals = [[record(f"scan {fusion}+graph", ms, device="gpu") for fusion in FUSIONS] for ms in (1, 1, 2, 2)]
    rows = make_rows(by_commit(*rivals))
    (history,) = find_histories(rows)
    boxes = [text.get_window_extent() for text in figure(history, styles(rows)).axes[0].texts]
    assert len(boxes) > 1
    assert not any(first.overlaps(second) for first, second in itertools.combinations(boxes, 2))


def test_only_the_last_two_runs_of_a_case_get_findings(tmp_path):
    runs = by_commit(graph(1), [graph(1), graph(3, hidden_size=8)], graph(1), graph(1), graph(1))
    write_report({name: Run(records) for name, records in runs.items()}, tmp_path / "report.html")
    page = (tmp_path / "report.html").read_text()
    assert re.findall(r"<h3>On .* run (\d)</h3>", page) == ["1", "3", "4"]
    assert "last 2 runs" in page


def of_processes(*times):
    one = record(ms=[1] * len(times))
    return replace(one, processes=[replace(p, samples_ms=[ms]) for p, ms in zip(one.processes, times, strict=True)])


def test_noise_between_two_runs_does_not_hide_a_large_step_beside_them():
    """The first times are a NumPy function's on shared cores, before and after its work was tripled."""
    old, new = [of_processes(0.311, 0.314, 0.186), of_processes(0.242, 0.247, 0.185)], of_processes(0.942, 0.574, 0.608)
    assert steps(by_commit(*old, new)) == [(TIME, "2", 2.2)]
    assert steps(by_commit(new, *old)) == [(TIME, "1", 0.5)]
    assert steps(by_commit(*old, of_processes(0.6, 0.19, 0.55))) == []
