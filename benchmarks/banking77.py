"""A study on Banking77: 5 labels a class, half of the training file unlabelled, a student 3 times faster."""

from pathlib import Path

from common import parser, read_csv
from sklearn.model_selection import train_test_split

import tutee


def fine_tune_teacher(rows, other_rows, folder):
    """Plain supervised training: the "teacher" of this run only looks up the label."""
    known = {text.strip(): label for part in (rows, other_rows) for text, label in part.itertuples(index=False)}
    tutee.distill(
        lambda texts: [known[text] for text in texts],
        "sentence-transformers/all-MiniLM-L12-v2",
        teacher_output="labels",
        data=rows,
        eval_data=other_rows,
        epochs=10,
        validation_share=0,
        control=False,
        out=folder,
    )


if __name__ == "__main__":
    arguments = parser(__doc__, "train.csv and test.csv")
    arguments.add_argument("--teacher", type=Path, default=Path("build/banking77-teacher"), help="Made if missing.")
    arguments.add_argument("--seeds", default="0,1,2")
    options = arguments.parse_args()
    train = read_csv(options.data / "train.csv")
    first, second = train_test_split(train, test_size=0.5, stratify=train.category, random_state=0)
    if not (options.teacher / "report.json").exists():
        fine_tune_teacher(first, second, options.teacher)
    study = tutee.study(
        options.teacher,
        data=first.groupby("category").head(5),
        unlabelled=second[["text"]],
        eval_data=options.data / "test.csv",
        speedup=3,
        seeds=options.seeds,
    )
    print(study)
    print(f"The student keeps {study['arms']['mixtures']['mean'] / study['teacher']:.1%} of the teacher's accuracy.")
