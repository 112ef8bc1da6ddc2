"""The copy paper's table on revisited Oxford."""

from pathlib import Path

from tensorret.data.benchmarks import load_revisited
from tensorret.experiments.retrieval_table import retrieval_table
from tensorret.experiments.run import Run
from tensorret.report.tables import Table

TITLE = "Revisited Oxford, medium protocol"


def run(run: Run, *, root: Path, vocabulary: Path | None = None) -> list[Table]:
    """Rank the database for each query box, and judge by the medium, hard and easy protocols.

    Args:
        root: Holds `jpg/` and `gnd_roxford5k.pkl`.
        vocabulary: A folder of other images to learn vocabularies from, in place of the searched ones.
    """
    return retrieval_table(run, TITLE, load_revisited(root, "roxford5k"), vocabulary).write(run, TITLE)
