"""On a GPU, with no download: a Llama of 8B teaches one of 1B, both with random weights; and the loss alone.

Each is timed beside plain PyTorch, and beside TRL and Liger where they are installed. `--tiny` runs anywhere.
"""

import argparse
import gc
import tempfile
import time
from importlib.util import find_spec

import numpy as np
import torch
from common import print_table
from tokenizers import Tokenizer, models, pre_tokenizers
from torch.nn import functional
from transformers import AutoModelForCausalLM, LlamaConfig, PreTrainedTokenizerFast

import tutee
from tutee.losses import Head, fused_loss, jsd

DEVICE = torch.accelerator.current_accelerator(check_available=True) or torch.device("cpu")
CHAT = (
    "{% for m in messages %}{{ m.role }} {{ m.content }} </s> {% endfor %}{{ 'assistant ' if add_generation_prompt }}"
)
BATCH, RATE = 8, 1e-5


def llama(words, width, units, layers, dtype):
    torch.manual_seed(layers)
    config = LlamaConfig(
        vocab_size=len(words),
        hidden_size=width,
        intermediate_size=units,
        num_hidden_layers=layers,
        num_key_value_heads=8,
        num_attention_heads=32 if width > 256 else 8,
        eos_token_id=0,
        tie_word_embeddings=dtype == torch.float32,
    )
    with DEVICE:
        return AutoModelForCausalLM.from_config(config, dtype=dtype).cpu()


def tokenizer(size):
    names = ["</s>", "<pad>", "user", "assistant", *(f"w{number}" for number in range(4, size))]
    rules = Tokenizer(models.WordLevel({name: number for number, name in enumerate(names)}, "<pad>"))
    rules.pre_tokenizer = pre_tokenizers.WhitespaceSplit()
    return PreTrainedTokenizerFast(tokenizer_object=rules, eos_token="</s>", pad_token="<pad>", chat_template=CHAT)


def chats(count, vocabulary, longest):
    draw = np.random.default_rng(0)

    def text(most):
        return " ".join(f"w{number}" for number in draw.integers(4, vocabulary, draw.integers(most // 4, most)))

    return [
        {
            "messages": [
                {"role": "user", "content": text(longest // 4)},
                {"role": "assistant", "content": text(longest * 3 // 4 - 8)},
            ]
        }
        for _ in range(count)
    ]


def measured(call):
    """The call's own seconds if it gives them, and the peak in GiB above what was there before."""
    gc.collect()
    cuda = DEVICE.type == "cuda"
    if cuda:
        torch.cuda.empty_cache()
        torch.cuda.reset_peak_memory_stats()
    before, began = cuda and torch.cuda.memory_allocated(), time.perf_counter()
    seconds = call()
    torch.ones(1, device=DEVICE).item()
    return seconds or time.perf_counter() - began, (
        torch.cuda.max_memory_allocated() - before
    ) / 2**30 if cuda else float("nan")


def plain(teacher, student, words, rows):
    teacher, student = teacher.to(DEVICE), student.to(DEVICE)
    optimizer, began = torch.optim.AdamW(student.parameters(), RATE, fused=True), time.perf_counter()
    for start in range(0, len(rows), BATCH):
        batch = words.apply_chat_template(
            [row["messages"] for row in rows[start : start + BATCH]], padding=True, return_tensors="pt"
        ).to(DEVICE)
        answering = ((batch["input_ids"] == 3).cumsum(1) > 0) & (batch["input_ids"] > 1)
        with torch.autocast(DEVICE.type, torch.bfloat16):
            with torch.no_grad():
                theirs = teacher(**batch, use_cache=False).logits[answering].float().log_softmax(-1)
            own = student(**batch, use_cache=False).logits[answering].float().log_softmax(-1)
        functional.kl_div(own, theirs, reduction="batchmean", log_target=True).backward()
        torch.nn.utils.clip_grad_norm_(student.parameters(), 1.0)
        optimizer.step()
        optimizer.zero_grad()
    torch.ones(1, device=DEVICE).item()
    return time.perf_counter() - began


def with_trl(teacher, student, words, rows, folder, liger):
    from datasets import Dataset
    from trl.experimental.gkd import GKDConfig, GKDTrainer

    # Half a batch a pass, since its logits would not fit in 80 GB otherwise.
    recipe = {
        "per_device_train_batch_size": BATCH // 2,
        "gradient_accumulation_steps": 2,
        "num_train_epochs": 1,
        "learning_rate": RATE,
    }
    recipe |= {
        "bf16": True,
        "use_cpu": DEVICE.type == "cpu",
        "gradient_checkpointing": False,
        "use_liger_kernel": liger,
    }
    settings = GKDConfig(folder, lmbda=0.0, beta=0.0, temperature=1.0, save_strategy="no", report_to=[], **recipe)
    trainer = GKDTrainer(
        model=student,
        teacher_model=teacher,
        args=settings,
        train_dataset=Dataset.from_list(rows),
        processing_class=words,
    )
    return trainer.train().metrics["train_runtime"]


def with_tutee(teacher, student, words, rows, folder):
    recipe = {"batch_size": BATCH, "epochs": 1, "learning_rate": RATE, "teacher_weight": 1, "teacher_precision": "bf16"}
    others = {
        "eval_data": chats(len(rows) + 2, len(words), 64)[-2:],
        "validation_share": 0,
        "control": False,
        "generations": 0,
    }
    seconds = tutee.distill((teacher, words), (student, words), data=rows, cache_dir=folder, **recipe, **others).report[
        "seconds"
    ]
    return seconds["teacher"] + seconds["train"]


def training(sizes, vocabulary, longest, steps):
    words, table = tokenizer(vocabulary), []
    rows = chats(steps * BATCH, vocabulary, longest)
    tokens = sum(len(turn["content"].split()) + 2 for row in rows for turn in row["messages"])
    with tempfile.TemporaryDirectory() as folder:
        arms = {"plain PyTorch": (plain,)} | ({"TRL": (with_trl, folder, False)} if find_spec("trl") else {})
        arms |= {"TRL with Liger": (with_trl, folder, True)} if find_spec("trl") and find_spec("liger_kernel") else {}
        arms |= dict.fromkeys(("Tutee, first epoch", "Tutee, cached"), (with_tutee, folder))
        for name, (run, *more) in arms.items():
            pair = llama(words, *sizes[0], torch.bfloat16), llama(words, *sizes[1], torch.float32)
            seconds, peak = measured(lambda: run(*pair, words, rows, *more))  # noqa: B023
            table.append([name, f"{tokens / seconds:,.0f}", f"{peak:.1f}"])
            print(table[-1], flush=True)
    print_table(["", "tokens a second", "peak GiB"], table)


def loss_alone(tokens, width, vocabulary):
    states, theirs = torch.randn(2, tokens, width, device=DEVICE, dtype=torch.bfloat16)
    weight, head = torch.randn(2, vocabulary, width, device=DEVICE, dtype=torch.bfloat16) / width**0.5
    labels, own = torch.randint(vocabulary, [tokens], device=DEVICE), (states.requires_grad_(), weight.requires_grad_())
    arms = {
        "plain PyTorch": lambda: jsd((states @ weight.T).float(), (theirs @ head.T).float()).mean(),
        "Tutee": lambda: fused_loss(states, Head(weight), theirs, Head(head), loss="jsd"),
    }
    if find_spec("liger_kernel"):
        from liger_kernel.chunked_loss import LigerFusedLinearJSDLoss

        arms["Liger"] = lambda: LigerFusedLinearJSDLoss(0.0, 1.0)(states, weight, theirs, head, labels)
    table = []
    for name, loss in arms.items():
        seconds, peak = min(measured(lambda: torch.autograd.grad(loss(), own) and None) for _ in range(5))  # noqa: B023
        table.append([name, f"{1000 * seconds:.1f}", f"{peak:.2f}"])
    print_table(["JSD and its gradient", "ms", "peak GiB"], table)


if __name__ == "__main__":
    arguments = argparse.ArgumentParser(description=__doc__)
    arguments.add_argument("--tiny", action="store_true")
    arguments.add_argument("--steps", type=int, default=100)
    given = arguments.parse_args()
    if DEVICE.type == "cpu" and not given.tiny:
        raise SystemExit("There is no GPU. --tiny tries the script on the CPU.")
    loss_alone(*(256, 64, 2000) if given.tiny else (8192, 4096, 128_256))
    if given.tiny:
        training([(64, 128, 3), (32, 64, 2)], 2000, 64, 4)
    else:
        training([(4096, 14336, 32), (2048, 8192, 16)], 128_256, 1024, given.steps)
