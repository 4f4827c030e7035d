"""What vectors hold: the labels that can be read off them, and how many directions they use."""

import warnings

import numpy as np
import scipy

NEIGHBOURS, FOLDS = 20, 5


def _unit(vectors: np.ndarray) -> np.ndarray:
    return vectors / np.linalg.norm(vectors, axis=1, keepdims=True).clip(1e-12)


def spread(vectors: np.ndarray) -> float:
    """How far their directions lie from the mean one: 0 if all are the same, 1 at most."""
    return float(np.sqrt(_unit(vectors.astype(float)).var(0).sum()))


def effective_rank(vectors: np.ndarray) -> float:
    """The exponential of the entropy of their singular values (Roy and Vetterli, 2007)."""
    values = np.linalg.svd(vectors - vectors.mean(0, np.float64), compute_uv=False)
    return float(np.exp(scipy.stats.entropy(values))) if values.sum() > 0 else 0.0


def neighbours_right(vectors: np.ndarray, labels: np.ndarray) -> np.ndarray:
    """Whether each row's nearest others, by cosine and weighted by rank, name its label."""
    from sklearn.neighbors import NearestNeighbors

    count = int(np.clip(len(labels) // len(np.unique(labels)) // 2, 1, NEIGHBOURS))
    nearest = (
        NearestNeighbors(n_neighbors=count, algorithm="brute").fit(_unit(vectors)).kneighbors(return_distance=False)
    )
    return np.array([np.bincount(own, count - np.arange(count) / 2).argmax() for own in labels[nearest]]) == labels


def probe_right(vectors: np.ndarray, labels: np.ndarray) -> np.ndarray:
    """Whether a logistic regression on the other folds names each row's label."""
    from sklearn.linear_model import LogisticRegression
    from sklearn.model_selection import KFold
    from threadpoolctl import threadpool_limits

    right, scaled = np.zeros(len(labels), bool), np.nan_to_num((vectors - vectors.mean(0)) / vectors.std(0).clip(1e-9))
    with warnings.catch_warnings(action="ignore"), threadpool_limits(1):  # at this size, threads only fight
        for known, held in KFold(FOLDS, shuffle=True, random_state=0).split(scaled):
            if len(np.unique(labels[known])) > 1:
                right[held] = (
                    LogisticRegression(max_iter=100).fit(scaled[known], labels[known]).predict(scaled[held])
                    == labels[held]
                )
    return right
