"""SmolLM2-135M-Instruct cut to 15 layers on Dolly: default options against the control, then the sampled cache."""

import tempfile

from common import parser, print_table, read_jsonl

import tutee

TEACHER, EVAL_ROWS = "HuggingFaceTB/SmolLM2-135M-Instruct", 200


def main():
    arguments = parser(__doc__, "dolly.jsonl")
    arguments.add_argument("--rows", type=int, default=800)
    arguments.add_argument("--out", help="A folder for the first run's student and report.")
    given = arguments.parse_args()
    rows = read_jsonl(given.data / "dolly.jsonl")
    with tempfile.TemporaryDirectory() as cache:
        shared = {"data": rows[: given.rows], "eval_data": rows[-EVAL_ROWS:], "cache_dir": cache}
        exact = tutee.distill(TEACHER, student_layers=15, out=given.out, **shared)
        print(exact.report, exact.recipe, sep="\n\n", flush=True)
        same = {"kept_layers": exact.recipe["kept_layers"], "control": False, "generations": 0}
        sampled = tutee.distill(TEACHER, teacher_cache="sampled", **same, **shared).report
        print(*tutee.list_cache(cache_dir=cache), sep="\n")
    models = exact.report["models"]
    named = {"teacher": models["teacher"], "control": models["control"], "exact cache": models["student"]}
    print_table(
        ["", "perplexity", "of the control's", "of the exact cache's"],
        [
            [name, f"{own['score']:.2f}", *(f"{own['score'] / models[r]['score']:.1%}" for r in ("control", "student"))]
            for name, own in (named | {"sampled cache": sampled["models"]["student"]}).items()
        ],
    )


if __name__ == "__main__":
    main()
