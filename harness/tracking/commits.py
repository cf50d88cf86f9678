"""Lists and measures a suite's cases at the commit that asv has reached, or else in the working tree."""

import os
from collections.abc import Iterator, Mapping
from contextlib import chdir, contextmanager
from typing import Any

from layerbench.harness.decode import decode
from layerbench.harness.errors import UsageError
from layerbench.harness.gate.base import commit_named, find_repository
from layerbench.harness.gate.benchmarks import Benchmarks
from layerbench.harness.gate.proof import Imports, refuse_shared_code
from layerbench.harness.gate.side import Side, open_side, start_round
from layerbench.harness.gate.verdict import not_built
from layerbench.harness.git import git, git_list, status
from layerbench.harness.records.case import Case, override_text
from layerbench.harness.records.record import FAILURES
from layerbench.harness.scratch import scratch_folder
from layerbench.harness.tracking import figures


@contextmanager
def _side(asked: Mapping[str, Any]) -> Iterator[Side]:
    commit = os.environ.get("ASV_COMMIT") or None
    # asv runs its suites in temporary folders.
    with chdir(os.environ["ASV_CONF_DIR"]), scratch_folder() as folder:
        try:
            benchmarks = Benchmarks.read(**asked).with_defaults(processes=figures.MIN_PROCESSES)
            name, root = commit[:8] if commit else "the working tree", find_repository(benchmarks.path)
            with open_side(name, root, commit, benchmarks, folder) as side:
                yield side
        except UsageError as error:
            raise SystemExit(str(error)) from None


def _changed_since(side: Side) -> list[str]:
    """The files in which the commit differs from HEAD, from which any installed copy or binary was made."""
    root, commit = side.tree.root, side.tree.commit
    return git_list(root, "diff-tree", "-r", "--name-only", commit, "HEAD") if commit else []


def _ran_only_later_code(imports: Imports) -> bool:
    """Whether an earlier commit borrowed all that it ran. Its figures would then put a false step in the history.

    A lone file of workloads that has never been edited cannot, and may measure the commit's data or its build.
    """
    tree = imports.side.tree
    borrowed = imports.among(tree.borrowed)
    if not borrowed or imports.own - set(borrowed) or tree.commit == commit_named(tree.root, "HEAD"):
        return False
    edits = git(tree.root, "log", "--diff-filter=M", "--format=%h", f"{tree.commit}..HEAD", "--", *borrowed)
    return len(borrowed) > 1 or bool(edits) or "M" in "".join(status(tree.root, "--", *borrowed).values())


def list_cases(asked: Mapping[str, Any]) -> dict[str, Any]:
    """Each case's JSON, by its parameter value in asv."""
    with _side(asked) as side:
        # asv then tries another commit, where it would otherwise leave this workload out of every one.
        if reason := side.error or next((one.reason for one in side.unbuilt), None):
            raise UsageError(reason)
        return {figures.parameter(decode(Case, case), override_text): case for case in side.cases.values()}


def measure(asked: Mapping[str, Any], cases: Mapping[str, Any]) -> dict[str, figures.Reading]:
    """Readings by parameter value, for those of the listed cases that this commit has."""
    listed = {name: decode(Case, case) for name, case in cases.items()}
    names = {case.identity: name for name, case in listed.items()}
    with _side(asked) as side:
        start_round([side], names)
        records = side.measure(names)
        refuse_shared_code(imports := Imports.of(side), _changed_since(side))
        if _ran_only_later_code(imports):
            return {}
        records += not_built(side, listed.values())
    # A commit from before the benchmarks were written need not be able to run them.
    kept = [record for record in records if not (side.borrows and record.status in FAILURES)]
    return {names[record.case.identity]: figures.reading(record, record.status in FAILURES) for record in kept}
