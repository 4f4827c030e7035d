"""SST-2's sentences without labels: FLAN-T5-base, prompted, teaches MiniLM-L6."""

import tempfile

from common import SST2_STUDENT, parser, read_csv

import tutee

if __name__ == "__main__":
    arguments = parser(__doc__, "train.csv and validation.csv")
    arguments.add_argument("--mixtures", type=int)
    arguments.add_argument("--cache-dir", default=tempfile.mkdtemp())
    given = arguments.parse_args()
    result = tutee.distill(
        "google/flan-t5-base",
        SST2_STUDENT,
        labels=["negative", "positive"],
        instruction="What is the sentiment?",
        data=read_csv(given.data / "train.csv")[["text"]],
        eval_data=given.data / "validation.csv",
        mixtures=given.mixtures,
        cache_dir=given.cache_dir,
    )
    print(result.report, result.report["seconds"], result.recipe, sep="\n")
