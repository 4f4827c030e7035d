"""Three epochs of DistilBERT into MiniLM-L6 on SST-2's phrases, the teacher's pass included: Tutee and TextBrewer.

Each contender runs in a process of its own, on the same rows with the same recipe and no labels.
"""

import multiprocessing
import random
import sys
import tempfile
import time

import torch
import transformers
from common import SST2_STUDENT, SST2_TEACHER, parser, print_table, read_csv
from transformers import AutoModelForSequenceClassification, AutoTokenizer

EPOCHS, TEMPERATURE = 3, 4


def with_tutee(texts, validation, options):
    import tutee

    with tempfile.TemporaryDirectory() as cache_dir:
        report = tutee.distill(
            SST2_TEACHER,
            SST2_STUDENT,
            data=texts,
            eval_data=validation,
            epochs=EPOCHS,
            batch_size=options.batch_size,
            learning_rate=options.learning_rate,
            precision=options.precision,
            teacher_precision="auto" if options.precision == "bf16" else "fp32",
            cache_dir=cache_dir,
            quiet=True,
        ).report
    # Only rows that it trained on count, while its seconds also hold validation and the teacher's evaluation.
    seconds = report["seconds"]["teacher"] + report["seconds"]["train"]
    return EPOCHS * report["rows"]["train"] / seconds, report["models"]["student"]["score"]


class Logits(torch.nn.Module):
    def __init__(self, name, attention, precision):
        super().__init__()
        self.model = AutoModelForSequenceClassification.from_pretrained(name, attn_implementation=attention)
        self.bf16 = precision == "bf16"

    def forward(self, input_ids, attention_mask):
        with torch.autocast("cpu", enabled=self.bf16):
            return self.model(input_ids=input_ids, attention_mask=attention_mask).logits.float()


def fastest(name, batches, precision, training):
    """The model with whichever attention is faster on these batches."""

    def seconds(model):
        for _ in range(2):  # the first round compiles kernels
            began = time.perf_counter()
            for batch in batches:
                with torch.set_grad_enabled(training):
                    total = model.train(training)(**batch).sum()
                if training:
                    total.backward()
        model.zero_grad()
        return time.perf_counter() - began

    return min((Logits(name, attention, precision) for attention in ("sdpa", "eager")), key=seconds)


def with_textbrewer(texts, validation, options, by_length=False, dropout=True):
    import textbrewer

    transformers.logging.set_verbosity_error()
    transformers.logging.disable_progress_bar()
    torch.manual_seed(0)
    random.seed(0)
    tokenizer = AutoTokenizer.from_pretrained(SST2_STUDENT)  # the teacher has the same vocabulary

    def batched(rows):
        parts = (rows[start : start + options.batch_size] for start in range(0, len(rows), options.batch_size))
        return [dict(tokenizer(part, padding=True, return_token_type_ids=False, return_tensors="pt")) for part in parts]

    if by_length:
        texts = sorted(texts, key=lambda text: len(tokenizer.tokenize(text)))
    began = time.perf_counter()
    batches = batched(texts)
    seconds = time.perf_counter() - began
    random.shuffle(batches)
    teacher = fastest(SST2_TEACHER, batches[:3], options.precision, training=False)
    student = fastest(SST2_STUDENT, batches[:3], options.precision, training=True)
    for layer in student.modules():
        if isinstance(layer, torch.nn.Dropout) and not dropout:
            layer.p = 0.0
    optimizer = torch.optim.AdamW(student.parameters(), options.learning_rate, fused=True)
    steps = EPOCHS * len(batches)
    with tempfile.TemporaryDirectory() as folder:
        distiller = textbrewer.BasicDistiller(
            textbrewer.TrainingConfig(device="cpu", output_dir=folder, ckpt_epoch_frequency=EPOCHS),
            textbrewer.DistillationConfig(temperature=TEMPERATURE, is_caching_logits=True),
            teacher,
            student,
            *[lambda batch, logits: {"logits": logits}] * 2,
        )
        began = time.perf_counter()
        with distiller:
            distiller.train(
                optimizer,
                batches,
                EPOCHS,
                scheduler_class=transformers.get_linear_schedule_with_warmup,
                scheduler_args={"num_warmup_steps": int(0.06 * steps), "num_training_steps": steps},
                max_grad_norm=1.0,
            )
        seconds += time.perf_counter() - began
    student.bf16 = False
    with torch.no_grad():
        answers = torch.cat([student.eval()(**batch).argmax(1) for batch in batched(validation.text.tolist())])
    return EPOCHS * len(texts) / seconds, (answers.numpy() == (validation.label == "positive")).mean()


CONTENDERS = {
    "Tutee": (with_tutee, {}),
    "TextBrewer": (with_textbrewer, {}),
    "TextBrewer, batches by length, no dropout": (with_textbrewer, {"by_length": True, "dropout": False}),
}

if __name__ == "__main__":
    arguments = parser(__doc__, "train_phrases.csv and validation.csv")
    arguments.add_argument("--rows", type=int, default=16_000)
    arguments.add_argument("--batch-size", type=int, default=64)
    arguments.add_argument("--learning-rate", type=float, default=1.3e-4)
    arguments.add_argument("--precision", choices=["bf16", "fp32"], default="bf16")
    options = arguments.parse_args()
    texts = read_csv(options.data / "train_phrases.csv").text.sample(options.rows, random_state=0).tolist()
    validation = read_csv(options.data / "validation.csv")
    results = {}
    for name, (run, settings) in CONTENDERS.items():
        with multiprocessing.get_context("spawn").Pool(1) as process:
            results[name] = process.apply(run, (texts, validation, options), settings)
        print(name, results[name], file=sys.stderr, flush=True)
    rows = [
        [name, f"{speed:.0f}", f"{speed / results['TextBrewer'][0]:.2f}", f"{accuracy:.1%}"]
        for name, (speed, accuracy) in results.items()
    ]
    print_table(["", "Rows per second", "Ratio", "Accuracy"], rows)
