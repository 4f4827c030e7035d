"""Methods side by side on Dolly, each for about the same seconds, the teacher's work included."""

import tempfile

from common import parser, print_table, read_jsonl

import tutee

TEACHER, OTHER_STUDENT = "HuggingFaceTB/SmolLM2-135M-Instruct", "distilbert/distilgpt2"
CUT = {"kept_layers": [0, 1, 2, 8, 9, 10, 11, 20, 21, 22, 23, 24, 27, 28, 29]}
"""The 15 layers that Tutee chooses on Dolly's rows 5,000 to 5,340."""
OTHER = {"student": OTHER_STUDENT, "learning_rate": 2e-4}
# The options, and the seconds that a step of 8 rows takes on 2 cores, which make the budget a number of steps.
ARMS = {
    "control": (CUT | {"teacher_weight": 0}, 1.0),
    "word-level": (CUT | {"teacher_weight": 0.8}, 1.5),
    "sequence-level": (CUT | {"sequence_level": True}, 2.0),
    "on-policy": (CUT | {"on_policy": 1}, 2.1),
    "GPT-2 student, sequence-level": (OTHER | {"sequence_level": True, "teacher_weight": 0}, 1.9),
    "GPT-2 student, word-level by spans": (OTHER | {"teacher_weight": 0.5}, 1.5),
}


def cell(model, name, scale=1, digits=2):
    if name not in model["scores"]:
        return "-"
    value, low, high = (f"{scale * x:.{digits}f}" for x in (model["scores"][name], *model["intervals"][name]))
    return f"{value} ({low} to {high})"


def main():
    arguments = parser(__doc__, "dolly.jsonl")
    arguments.add_argument("--seconds", type=float, default=75)
    given = arguments.parse_args()
    rows = [row for row in read_jsonl(given.data / "dolly.jsonl") if len(row["prompt"]) < 600]
    shared = {"data": rows[:3000], "eval_data": rows[-128:], "validation_share": 0, "control": False}
    shared |= {"batch_size": 8, "max_length": 256, "max_new_tokens": 64, "metric": "rouge-l"}
    table = []
    for name, (options, step_seconds) in ARMS.items():
        steps = round(given.seconds / step_seconds)
        with tempfile.TemporaryDirectory() as cache:
            report = tutee.distill(TEACHER, steps=steps, cache_dir=cache, **shared | options).report
        spent = f"{report['seconds']['teacher'] + report['seconds']['train']:.0f}"
        shown = [("teacher", "-", "-", "teacher")] * (not table) + [(name, steps, spent, "student")]
        for *first, role in shown:
            own = report["models"][role]
            table.append([*first, cell(own, "rouge-l", 100, 1), cell(own, "kl"), cell(own, "bits-per-byte")])
        print(table[-1], flush=True)
    print_table(["", "steps", "seconds", "ROUGE-L", "KL", "bits per byte"], table)


if __name__ == "__main__":
    main()
