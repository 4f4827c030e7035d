"""BERT-base cut to 6 layers and distilled on WikiText-2; then it and BERT-base are fine-tuned alike on SST-2."""

import tempfile
from pathlib import Path

import numpy as np
import torch
from common import parser, print_table, read_csv

import tutee
from tutee.data.inputs import Texts
from tutee.models import hub
from tutee.tasks.text import TextClassifier

TEACHER = "google-bert/bert-base-uncased"
EPOCHS, BATCH, RATE = 2, 32, 5e-5
SCORED_LINES, MORE_FROM = 500, 704  # the second is where an article begins


def fine_tuned_accuracy(source, train, test, seed):
    """Labels alone, a fixed recipe and the last step. Tutee's packed encoder only makes it quicker."""
    torch.manual_seed(seed)
    model = TextClassifier(*hub.load(source, trained=False, trust_remote_code=False), "", torch.device("cpu"), None)
    encoded, labels = model.encode(Texts(train.iloc[:, :1].to_numpy(object))), torch.tensor(train.label.to_numpy())
    order = np.concatenate([np.random.default_rng((seed, epoch)).permutation(len(train)) for epoch in range(EPOCHS)])
    steps = order[: len(order) // BATCH * BATCH].reshape(-1, BATCH)
    optimizer = torch.optim.AdamW(model.parameters(), RATE, fused=True)
    for step, rows in enumerate(steps):
        optimizer.param_groups[0]["lr"] = RATE * min((step + 1) / (0.1 * len(steps)), (1 - step / len(steps)) / 0.9)
        for places, batch in encoded.batches(rows, None, True):
            with model.arithmetic("auto").active():
                loss = torch.nn.functional.cross_entropy(model(batch), labels[rows[places]], reduction="sum")
            (loss / BATCH).backward()
        torch.nn.utils.clip_grad_norm_(model.parameters(), 1.0, foreach=True)
        optimizer.step()
        optimizer.zero_grad()
    return (model.logits(Texts(test.iloc[:, :1].to_numpy(object)), "fp32").argmax(-1) == test.label).mean()


def main():
    arguments = parser(__doc__, "the folders wikitext2 (valid.txt, test.txt) and sst2 (train.csv, validation.csv)")
    arguments.add_argument("--epochs", type=float, default=2)
    arguments.add_argument("--features", help="Also match inner layers. The control is then left out.")
    arguments.add_argument("--more-text", action="store_true", help="Also train on the unscored part of test.txt.")
    arguments.add_argument("--seeds", type=int, default=1, help="Of the fine-tuning.")
    arguments.add_argument("--out", type=Path, help="A folder for the student and its report.")
    given = arguments.parse_args()
    lines = (given.data / "wikitext2/test.txt").read_text(encoding="utf-8").splitlines(keepends=True)
    train, test = (read_csv(given.data / f"sst2/{name}.csv") for name in ("train", "validation"))
    train.label, test.label = (1 * (rows.label == "positive") for rows in (train, test))
    with tempfile.TemporaryDirectory() as scratch:
        held_out, out = Path(scratch, "test.txt"), given.out or Path(scratch, "student")
        held_out.write_text("".join(lines[:SCORED_LINES]), encoding="utf-8")
        data = {"data": given.data / "wikitext2/valid.txt", "eval_data": held_out}
        if given.more_text:
            (more := Path(scratch, "more.txt")).write_text("".join(lines[MORE_FROM:]), encoding="utf-8")
            data["unlabelled"] = more
        data |= {"features": given.features, "control": not given.features}
        print(tutee.distill(TEACHER, student_layers=6, epochs=given.epochs, out=out, **data).report, flush=True)
        scores = {
            name: [fine_tuned_accuracy(str(source), train, test, seed) for seed in range(given.seeds)]
            for name, source in (("student", out), ("BERT-base", TEACHER))
        }
    print_table(
        ["", "accuracy", "seeds", "of BERT-base's"],
        [
            [
                name,
                f"{np.mean(own):.1%}",
                " ".join(f"{s:.1%}" for s in own),
                f"{np.mean(own) / np.mean(scores['BERT-base']):.1%}",
            ]
            for name, own in scores.items()
        ],
    )


if __name__ == "__main__":
    main()
