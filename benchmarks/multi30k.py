"""T5-small teaches a cut copy of itself to translate, from Multi30k's English sentences alone."""

import tempfile
import time

import sacrebleu
import torch
from common import parser, print_table, read_jsonl
from transformers import AutoModelForSeq2SeqLM, AutoTokenizer

import tutee

TEACHER, PREFIX, TIMED_ROWS = "google-t5/t5-small", "translate English to German: ", 60


def translate(model, tokenizer, sentences):
    batch = tokenizer([PREFIX + sentence for sentence in sentences], padding=True, return_tensors="pt")
    written = model.generate(**batch, num_beams=1, do_sample=False, max_new_tokens=96)
    return tokenizer.batch_decode(written, skip_special_tokens=True)


def main():
    arguments = parser(__doc__, "Multi30k's train.jsonl and test.jsonl")
    arguments.add_argument("--layers", type=int, default=2, help="Of the decoder's 6.")
    arguments.add_argument("--out", help="A folder for the student and its report.")
    given = arguments.parse_args()
    english = [row["source"] for row in read_jsonl(given.data / "train.jsonl")]
    with tempfile.TemporaryDirectory() as cache:
        result = tutee.distill(
            TEACHER, data=english, instruction=PREFIX, student_layers=given.layers, cache_dir=cache, out=given.out
        )
    print(result.report, result.recipe, result.report["seconds"], sep="\n\n", flush=True)

    # From here on, plain transformers in fp32.
    test, tokenizer = read_jsonl(given.data / "test.jsonl"), AutoTokenizer.from_pretrained(TEACHER)
    test.sort(key=lambda row: len(row["source"]))
    sources, models = [row["source"] for row in test], [AutoModelForSeq2SeqLM.from_pretrained(TEACHER), result.student]
    seconds, written = torch.zeros(2, 2), [[], []]
    for mode, parts in enumerate(
        ([[s] for s in sources[:: len(test) // TIMED_ROWS]], [sources[i : i + 50] for i in range(0, len(test), 50)])
    ):
        for part in parts:
            for index, model in enumerate(models):
                began = time.perf_counter()
                written[index] += translate(model, tokenizer, part) * mode
                seconds[index, mode] += time.perf_counter() - began
    bleu = [sacrebleu.corpus_bleu(own, [[row["target"] for row in test]]).score for own in written]
    print_table(
        ["", "BLEU", "of the teacher's", "speed, one sentence", "speed, 50 at once"],
        [
            [name, f"{bleu[i]:.1f}", f"{bleu[i] / bleu[0]:.1%}", *(f"{ratio:.2f}" for ratio in seconds[0] / seconds[i])]
            for i, name in enumerate(("teacher", "student"))
        ],
    )


if __name__ == "__main__":
    main()
