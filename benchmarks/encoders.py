"""A tagger and an embedding model, each cut to a speed budget and distilled without labels."""

import tempfile
from pathlib import Path

from common import parser, read_csv

import tutee


def entities(data, **options):
    """dslim/bert-base-NER, on three quarters of WikiGold's documents and WNUT's words. Scored on the other quarter."""
    documents = (data / "wikigold/wikigold.conll").read_text(encoding="utf-8").split("-DOCSTART- O\n")
    with tempfile.TemporaryDirectory() as folder:
        train, test = Path(folder, "train.conll"), Path(folder, "test.conll")
        test.write_text("\n".join(documents[::4]), encoding="utf-8")
        lines = "\n".join(text for number, text in enumerate(documents) if number % 4).split("\n")
        train.write_text("\n".join(line.partition(" ")[0] for line in lines), encoding="utf-8")
        files = {"data": train, "unlabelled": data / "wnut17/train.conll", "eval_data": test}
        return tutee.distill("dslim/bert-base-NER", speedup=2, **files, **options)


def embeddings(data, **options):
    """MiniLM-L12, on the sentences of STS-B's training pairs. Scored on its test pairs."""
    pairs = read_csv(data / "stsb/train.csv")
    sentences = list(dict.fromkeys([*pairs.sentence1, *pairs.sentence2]))
    teacher = "sentence-transformers/all-MiniLM-L12-v2"
    return tutee.distill(teacher, speedup=2.5, data=sentences, eval_data=data / "stsb/test.csv", **options)


def main():
    arguments = parser(__doc__, "the folders wikigold, wnut17 and stsb")
    arguments.add_argument("job", choices=["entities", "embeddings"])
    arguments.add_argument("options", nargs="*", metavar="NAME=VALUE", help="Further options of tutee.distill.")
    given = arguments.parse_intermixed_args()
    result = globals()[given.job](given.data, **dict(option.split("=", 1) for option in given.options))
    print(result.report, result.recipe, result.report["seconds"], sep="\n\n")


if __name__ == "__main__":
    main()
