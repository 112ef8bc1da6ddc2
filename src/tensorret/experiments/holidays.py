"""The copy paper's table on INRIA Holidays."""

from pathlib import Path

from tensorret.data.benchmarks import load_holidays
from tensorret.experiments.retrieval_table import retrieval_table
from tensorret.experiments.run import Run
from tensorret.report.tables import Table

TITLE = "INRIA Holidays"


def run(run: Run, *, root: Path, vocabulary: Path | None = None) -> list[Table]:
    """Rank all other images for the first photo of each group.

    Args:
        root: Holds `100000.jpg`, `100001.jpg` and so on, directly or under `jpg/`.
        vocabulary: A folder of other images to learn vocabularies from, in place of the searched ones.
    """
    return retrieval_table(run, TITLE, load_holidays(root), vocabulary).write(run, TITLE)
