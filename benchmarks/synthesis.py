"""Each kind of synthesis on a local model, and a student of filtered rows against one of unfiltered rows."""

import random
import tempfile

from common import parser, print_table, read_jsonl

import tutee

TEACHER, STUDENT = "HuggingFaceTB/SmolLM2-360M-Instruct", "HuggingFaceTB/SmolLM2-135M-Instruct"
PRINCIPLES = ["Answer in at most two sentences.", "Use plain words that a child knows.", "Do not use lists."]
TOPICS = {
    "textbook": ["photosynthesis", "supply and demand", "volcanoes", "the printing press"],
    "code": ["loops", "sorting", "counting words", "recursion"],
    "maths": ["percentages", "fractions", "multiplication", "averages"],
}


def questions(folder):
    rows = [
        row for row in read_jsonl(folder / "dolly.jsonl") if len(row["prompt"]) < 200 and len(row["completion"]) < 600
    ]
    return random.Random(0).sample(rows, len(rows))


def samples(given, common):
    """Prints every row, to be read."""
    prompts, count = [row["prompt"] for row in questions(given.data)[: given.count]], given.count
    jobs = {
        "answers": {"data": prompts},
        "self-instruct": {"seed_tasks": given.data / "seed_tasks.jsonl", "count": count},
        "revision": {"data": prompts, "principles": PRINCIPLES, "student": STUDENT},
        **{style: {"topics": topics, "styles": style, "count": count} for style, topics in TOPICS.items()},
    }
    for name in given.kinds or jobs:
        funnel = tutee.synthesize(given.teacher, **jobs[name], max_new_tokens=320, **common)
        print(f"=== {name}\n{funnel}")
        for row in funnel["rows"] + funnel["rejected_rows"]:
            print(f"--- {row.get('reason', 'kept')} {row.get('detail', '')}")
            print(row.get("text") or "\n>>> ".join(message["content"] for message in row["messages"]), flush=True)


def compare(given, common):
    rows = questions(given.data)
    held, prompts = rows[:150], [row["prompt"] for row in rows[150 : 150 + given.count]]
    funnel = tutee.synthesize(
        given.teacher, data=prompts, sampling_temperature=1, max_new_tokens=128, eval_data=held, **common
    )
    print(funnel)
    kept = funnel["rows"]
    written = [row for row in kept + funnel["rejected_rows"] if row["messages"][-1]["content"]]
    table = []
    for name, taught in {"filtered": kept, "unfiltered": random.Random(0).sample(written, len(kept))}.items():
        data = [{"messages": row["messages"]} for row in taught]
        recipe = {
            "teacher_weight": 0,
            "epochs": 2,
            "validation_share": 0,
            "generations": len(held),
            "max_new_tokens": 128,
        }
        report = tutee.distill(STUDENT, STUDENT, data=data, eval_data=held, **recipe, **common).report
        for role in ("teacher", "student")[bool(table) :]:
            own = report["models"][role]
            cells = [
                f"{own['scores'][m]:.3f} ({own['intervals'][m][0]:.3f} to {own['intervals'][m][1]:.3f})"
                for m in ("perplexity", "rouge-l")
            ]
            table.append([name if role == "student" else "before", *cells, report["unfinished"][role]])
    print_table([f"{len(kept)} rows", "perplexity", "ROUGE-L", "unfinished"], table)


if __name__ == "__main__":
    arguments = parser(__doc__, "dolly.jsonl and seed_tasks.jsonl")
    arguments.add_argument("job", choices=("samples", "compare"))
    arguments.add_argument("--kinds", nargs="*")
    arguments.add_argument("--teacher", default=TEACHER)
    arguments.add_argument("--count", type=int, default=12)
    arguments.add_argument("--cache-dir", default=tempfile.mkdtemp())
    given = arguments.parse_args()
    globals()[given.job](given, {"cache_dir": given.cache_dir})
