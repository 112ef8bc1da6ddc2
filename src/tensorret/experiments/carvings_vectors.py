"""What the carvings paper does with a baseline's vectors and their labels: its statistics, and LMNN."""

import math

import torch
from torch import Tensor
from torch.nn import functional as F

from tensorret.core.features import Features
from tensorret.core.ranking import Ranking
from tensorret.core.stages import Method
from tensorret.data.categories import category_of
from tensorret.evaluate.ranked import judge
from tensorret.experiments.runner import Outcome
from tensorret.learn.lmnn import learn_lmnn
from tensorret.retrieve.bovw import BagOfWords
from tensorret.retrieve.vectors import NearestVectors

MOST_WORDS = 4096  # LMNN learns a square matrix of this side
MOST_IMAGES = 2000  # and its loss grows with the square of this
STATISTICS = ("To the category's mean", "To its prototype", "Between the means")


def has_vectors(method: Method) -> bool:
    """Whether a method is nothing but the distance between one short vector an image."""
    stages = [*method.retrievers.values(), *method.rerankers.values()]
    return len(stages) == 1 and (
        isinstance(stages[0], NearestVectors)
        or (isinstance(stages[0], BagOfWords) and stages[0].words <= MOST_WORDS)
    )


def unit_vectors(outcome: Outcome) -> tuple[Tensor, Tensor]:
    """The [B, D] vectors of the database and the [Q, D] ones of the queries."""
    collection = outcome.collection
    [(name, stage)] = outcome.method.retrievers.items()
    model = collection.model(name)

    def dense(encoded: Features) -> Tensor:
        if not isinstance(stage, BagOfWords):
            return encoded[stage.reads[0]].values
        words = encoded["words"]
        counts = torch.zeros(len(words), len(model["idf"]), device=collection.device)
        counts[words.owners(), words.values] = encoded["weights"].values.float()
        return F.normalize(counts)

    images = collection.as_queries(torch.arange(len(collection), device=collection.device))
    queries = stage.encode(model, outcome.features.to(collection.device), query=True)
    return dense(images), dense(queries)


def lmnn_metrics(outcome: Outcome) -> dict[str, float]:
    """Rank again, under a metric learned from the database's labels."""
    images, queries = unit_vectors(outcome)
    labels = _labels(outcome.collection.names)[1].to(images.device)
    step = math.ceil(len(images) / MOST_IMAGES)
    mapping, _ = learn_lmnn(images[::step], labels[::step])
    ranking = Ranking.from_scores(-torch.cdist(queries @ mapping, images @ mapping).cpu())
    judged = judge(ranking, outcome.relevant())
    return {
        "map": float(judged.average_precision().nanmean()),
        "precision_at_10": float(judged.precision_at(10).nanmean()),
    }


def statistics_of(outcome: Outcome) -> tuple[list[str], Tensor]:
    """The categories, and the `category_statistics` of all their images."""
    categories, labels = _labels([*outcome.collection.names, *(query.name for query in outcome.queries)])
    return categories, category_statistics(torch.cat(unit_vectors(outcome)).cpu(), labels)


def category_statistics(vectors: Tensor, labels: Tensor) -> Tensor:
    """[3, categories] mean distances, as `STATISTICS` names them: two visual scales, and the separation.

    A prototype is the image that is nearest, on average, to the others of its category.
    """
    groups = [vectors[labels == label].double() for label in labels.unique()]
    means = torch.stack([group.mean(dim=0) for group in groups])
    scales = [(group - mean).norm(dim=1).mean() for group, mean in zip(groups, means, strict=True)]
    prototypes = [torch.cdist(group, group).sum(dim=1).min() / max(len(group) - 1, 1) for group in groups]
    separations = torch.cdist(means, means).sum(dim=1) / max(len(groups) - 1, 1)
    return torch.stack([torch.stack(scales), torch.stack(prototypes), separations])


def _labels(names: list[str]) -> tuple[list[str], Tensor]:
    categories = sorted({category_of(name) for name in names})
    return categories, torch.tensor([categories.index(category_of(name)) for name in names])
