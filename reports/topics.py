"""Gathers the findings of the topics that only some runs have."""

from collections.abc import Sequence

from layerbench.reports import algorithms, flags, ladder, layers
from layerbench.reports.contests import Contest
from layerbench.reports.findings import Finding


def findings(contests: Sequence[Contest]) -> list[Finding]:
    """For the contests of one setting."""
    topics = algorithms.findings, flags.findings, ladder.findings, layers.findings
    return [finding for find in topics for finding in find(contests)]
