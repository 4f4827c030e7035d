"""Banking77: what the first rows that a budget buys teach a linear model, in Tutee's order and at random."""

import numpy as np
from common import parser, print_table, read_csv
from sklearn.feature_extraction.text import TfidfVectorizer
from sklearn.svm import LinearSVC

from tutee.data.inputs import hashed
from tutee.data.spread import spread_order

POOL, BOUGHT = 8000, (100, 300, 1000)

if __name__ == "__main__":
    rows = read_csv(parser(__doc__, "train.csv").parse_args().data / "train.csv").sample(frac=1, random_state=0)
    texts, labels = rows.iloc[:, 0].tolist(), rows.iloc[:, 1].to_numpy(object)
    words, scores = TfidfVectorizer(sublinear_tf=True).fit_transform(texts), {"spread": [], "random": []}
    for draw in "ab":
        keys = hashed(map(str.encode, texts[:POOL]), draw)
        for name, order in (("spread", spread_order(texts[:POOL], keys)), ("random", np.argsort(keys))):
            models = (LinearSVC().fit(words[order[:count]], labels[order[:count]]) for count in BOUGHT)
            scores[name].append([model.score(words[POOL:], labels[POOL:]) for model in models])
    print_table(
        ["Rows", *BOUGHT], [[name, *(f"{own:.1%}" for own in np.mean(both, 0))] for name, both in scores.items()]
    )
