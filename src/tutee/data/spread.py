"""An order of texts whose every beginning covers them widely."""

import numpy as np

SPREAD_ROWS, CANDIDATES, DIMENSIONS = 2000, 30_000, 64
"""Past the first rows, a random order covers the texts as well."""


def spread_order(texts: list[str], keys: np.ndarray) -> np.ndarray:
    """k-means++ seeding on the texts' words. It follows from their content, whatever the order of the file."""
    from sklearn.cluster import kmeans_plusplus
    from sklearn.feature_extraction.text import HashingVectorizer, TfidfTransformer
    from sklearn.preprocessing import normalize
    from sklearn.utils.extmath import randomized_svd

    shuffled = np.argsort(keys, kind="stable")
    candidates = shuffled[:CANDIDATES]
    if len(candidates) < 3:
        return shuffled
    # Parts of words also serve scripts without spaces.
    words = HashingVectorizer(
        analyzer="char_wb", ngram_range=(3, 4), n_features=1 << 14, alternate_sign=False, norm=None, dtype=np.float32
    )
    weighted = TfidfTransformer(sublinear_tf=True).fit_transform(
        words.transform(texts[row][:500] for row in candidates)
    )
    rows, sizes, _ = randomized_svd(weighted, min(DIMENSIONS, len(candidates)), n_iter=2, random_state=0)
    seeds = kmeans_plusplus(normalize(rows * sizes), min(SPREAD_ROWS, len(rows)), random_state=0, n_local_trials=4)[1]
    order = np.concatenate([candidates[seeds], shuffled])
    return order[np.sort(np.unique(order, return_index=True)[1])]
