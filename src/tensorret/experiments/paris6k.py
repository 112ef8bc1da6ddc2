"""The copy paper's table on Paris Buildings."""

from pathlib import Path

from tensorret.data.benchmarks import load_oxford
from tensorret.experiments.retrieval_table import retrieval_table
from tensorret.experiments.run import Run
from tensorret.report.tables import Table

TITLE = "Paris Buildings"


def run(run: Run, *, root: Path, vocabulary: Path | None = None) -> list[Table]:
    """Rank the database for each query box, and judge by Oxford's protocol.

    Args:
        root: Holds `images/`, and a folder of ground truth with the `*_query.txt` files.
        vocabulary: A folder of other images to learn vocabularies from, in place of the searched ones.
    """
    return retrieval_table(run, TITLE, load_oxford(root), vocabulary).write(run, TITLE)
