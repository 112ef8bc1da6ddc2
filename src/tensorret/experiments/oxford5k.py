"""The copy paper's table on Oxford Buildings."""

from pathlib import Path

from tensorret.data.benchmarks import load_oxford
from tensorret.data.download import fetch
from tensorret.experiments.retrieval_table import retrieval_table
from tensorret.experiments.run import Run
from tensorret.report.tables import Table
from tensorret.store.cache import cache_folder

TITLE = "Oxford Buildings"
URL = "https://thor.robots.ox.ac.uk/datasets/oxford-buildings/"
ARCHIVES = {"gt_files_170407": "gt_files_170407.tgz", "images": "oxbuild_images-v1.tgz"}


def run(run: Run, *, root: Path | None = None, vocabulary: Path | None = None, url: str = URL) -> list[Table]:
    """Rank the database for each query box, and judge by Oxford's protocol.

    Args:
        root: Holds `images/` and `gt_files_170407/`. By default they are downloaded to the cache folder.
        vocabulary: A folder of other images to learn vocabularies from, in place of the searched ones.
        url: Where the archives are downloaded from.
    """
    if root is None:
        root = cache_folder() / "datasets" / "oxford5k"
        fetch(url, ARCHIVES, root)
    return retrieval_table(run, TITLE, load_oxford(root), vocabulary).write(run, TITLE)
