"""SmolLM2-360M-Instruct teaches 135M-Instruct on GSM8K, in Tutee and in TRL, each in a process of its own.

`word` is word-level forward KL against GKDTrainer. `on-policy` is reverse KL on the student's own samples against
DistillationTrainer. Both students are then scored by plain transformers code, on test rows.
"""

import json
import resource
import subprocess
import sys
import tempfile
import time
from pathlib import Path

import torch
from common import parser, print_table, read_jsonl
from transformers import AutoModelForCausalLM, AutoTokenizer

TEACHER, STUDENT = "HuggingFaceTB/SmolLM2-360M-Instruct", "HuggingFaceTB/SmolLM2-135M-Instruct"
BATCH, RATE, NEW_TOKENS, SCORED_ROWS = 8, 3e-5, 64, 64


def chat(row, answered=True):
    return [{"role": "user", "content": row["question"]}, {"role": "assistant", "content": row["answer"]}][
        : 1 + answered
    ]


def run_trl(method, rows, folder, bf16):
    from datasets import Dataset
    from trl import DistillationConfig, DistillationTrainer
    from trl.experimental.gkd import GKDConfig, GKDTrainer

    shared = {
        "output_dir": str(folder / "trl"),
        "per_device_train_batch_size": BATCH,
        "num_train_epochs": 1,
        "learning_rate": RATE,
        "lr_scheduler_type": "constant",
        "temperature": 1.0,
        "bf16": bf16,
        "use_cpu": True,
        "gradient_checkpointing": False,
        "optim": "adamw_torch_fused",
        "save_strategy": "no",
        "report_to": [],
    }
    if method == "word":
        kind, settings = GKDTrainer, GKDConfig(lmbda=0.0, beta=0.0, **shared)
        data = [{"messages": chat(row)} for row in rows]
    else:
        kind, settings = DistillationTrainer, DistillationConfig(beta=1.0, max_completion_length=NEW_TOKENS, **shared)
        data = [{"prompt": chat(row, False)} for row in rows]
    trainer = kind(
        model=AutoModelForCausalLM.from_pretrained(STUDENT, dtype=torch.float32),
        teacher_model=AutoModelForCausalLM.from_pretrained(TEACHER, dtype=torch.bfloat16 if bf16 else torch.float32),
        args=settings,
        train_dataset=Dataset.from_list(data),
        processing_class=AutoTokenizer.from_pretrained(STUDENT),
    )
    began = time.perf_counter()
    trainer.train()
    seconds = time.perf_counter() - began
    trainer.save_model(folder / "trl")
    return seconds


def run_tutee(method, rows, folder, others, precision):
    import tutee

    own = {"loss": "forward-kl"} if method == "word" else {"on_policy": 1, "max_new_tokens": NEW_TOKENS}
    report = tutee.distill(
        TEACHER,
        STUDENT,
        data=[{"messages": chat(row, method == "word")} for row in rows],
        eval_data=[{"messages": chat(row)} for row in others],
        validation_share=0,
        batch_size=BATCH,
        epochs=1,
        learning_rate=RATE,
        schedule="constant",
        weight_decay=0,
        teacher_weight=1,
        temperature=1,
        control=False,
        generations=0,
        precision=precision,
        teacher_precision="auto" if precision == "bf16" else precision,
        cache_dir=folder / "cache",
        out=folder / "tutee",
        overwrite=True,
        **own,
    ).report
    return report["seconds"]["teacher"] + report["seconds"]["train"]


@torch.no_grad()
def held_out_kl(method, student, rows):
    """The mean over tokens, and its standard error over rows: on the reference answers, or the student's samples."""
    tokenizer = AutoTokenizer.from_pretrained(STUDENT, padding_side="left")
    models = [AutoModelForCausalLM.from_pretrained(name, dtype=torch.bfloat16) for name in (TEACHER, student)]
    prompts = [tokenizer.apply_chat_template(chat(row, False), add_generation_prompt=True) for row in rows]
    answers = [[*tokenizer(row["answer"]).input_ids, tokenizer.eos_token_id] for row in rows]
    if method != "word":
        torch.manual_seed(0)
        batch = tokenizer.pad(prompts, return_tensors="pt")
        drawn = models[1].generate(**batch, do_sample=True, top_k=0, max_new_tokens=NEW_TOKENS)
        ended = ([*ids, tokenizer.eos_token_id] for ids in drawn[:, batch.input_ids.shape[1] :].tolist())
        answers = [ids[: ids.index(tokenizer.eos_token_id) + 1][:NEW_TOKENS] for ids in ended]
    sums = []
    for prompt, answer in zip(prompts, answers, strict=True):
        ids = torch.tensor([prompt["input_ids"] + answer[:-1]])
        logs = [model(ids, logits_to_keep=len(answer)).logits.float().log_softmax(-1) for model in models]
        first, second = logs if method == "word" else logs[::-1]
        sums.append((first.exp() * (first - second)).sum())
    sums, counts = torch.stack(sums), torch.tensor([float(len(answer)) for answer in answers])
    mean = sums.sum() / counts.sum()
    return f"{mean:.4f} ± {(sums - mean * counts).norm() / counts.sum():.4f}"


def main():
    arguments = parser(__doc__, "GSM8K's train.jsonl and test.jsonl")
    arguments.add_argument("method", choices=["word", "on-policy"])
    arguments.add_argument("--steps", type=int, default=24)
    arguments.add_argument("--precision", choices=["bf16", "fp32"], default="bf16", help="Of both tools.")
    arguments.add_argument("--only", nargs=2, metavar=("TOOL", "FOLDER"), help="One run, in this process.")
    given = arguments.parse_args()
    rows, test = read_jsonl(given.data / "train.jsonl")[: given.steps * BATCH], read_jsonl(given.data / "test.jsonl")
    if given.only:
        tool, folder = given.only[0], Path(given.only[1])
        if tool == "trl":
            seconds = run_trl(given.method, rows, folder, given.precision == "bf16")
        else:
            seconds = run_tutee(given.method, rows, folder, test[-2:], given.precision)
        print(json.dumps([seconds, resource.getrusage(resource.RUSAGE_SELF).ru_maxrss / 2**20]))
        return
    runs = {"TRL": "trl", "Tutee": "tutee"} | ({"Tutee, cached": "tutee"} if given.method == "word" else {})
    figures = {}
    with tempfile.TemporaryDirectory() as folder:
        for name, tool in runs.items():
            command = [sys.executable, *sys.argv, "--only", tool, folder]
            printed = subprocess.run(command, check=True, stdout=subprocess.PIPE, text=True).stdout
            figures[name] = json.loads(printed.splitlines()[-1])
        kl = {tool: held_out_kl(given.method, f"{folder}/{tool}", test[:SCORED_ROWS]) for tool in ("trl", "tutee")}
    slow, large = figures["TRL"]
    print_table(
        ["", "seconds a step", "times TRL's speed", "peak GiB", "of TRL's", "held-out KL"],
        [
            [name, f"{s / given.steps:.2f}", f"{slow / s:.2f}", f"{peak:.1f}", f"{peak / large:.0%}", kl[runs[name]]]
            for name, (s, peak) in figures.items()
        ],
    )
    print("Before training:", held_out_kl(given.method, STUDENT, test[:SCORED_ROWS]))


if __name__ == "__main__":
    main()
