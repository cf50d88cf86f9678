"""Gathers the findings and tables of the topics that only some runs have."""

from collections.abc import Sequence

from layerbench.reports import flags, ladder, layers
from layerbench.reports.contests import Contest
from layerbench.reports.findings import Finding
from layerbench.reports.grids import Grid


def findings(contests: Sequence[Contest]) -> list[Finding]:
    """For the contests of one setting."""
    return [*flags.findings(contests), *ladder.findings(contests), *layers.findings(contests)]


def grids(settings: Sequence[Sequence[Contest]]) -> dict[str, list[Grid]]:
    """By the title of the section that they belong in."""
    return {
        flags.TITLE: [grid for contests in settings for grid in flags.grids(contests)],
        layers.TITLE: [grid for contests in settings for grid in layers.grids(contests)],
    }
