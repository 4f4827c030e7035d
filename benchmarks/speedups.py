"""What `--speedup` delivers, timed by plain transformers code on rows that Tutee did not see."""

import torch
from common import SST2_TEACHER, parser, print_table, read_csv, shape_of, speed_ratios
from PIL import Image
from transformers import AutoModelForCausalLM, AutoModelForImageClassification, AutoModelForSequenceClassification

import tutee

TEACHERS = {
    SST2_TEACHER: AutoModelForSequenceClassification,
    "microsoft/resnet-50": AutoModelForImageClassification,
    "openai-community/gpt2": AutoModelForCausalLM,
}


@torch.no_grad()
def measured(teacher, result, rows):
    batches = [result.tokenizer(row, return_tensors="pt") for row in rows]
    if teacher.can_generate():
        settings = {"min_new_tokens": 16, "max_new_tokens": 16, "do_sample": False, "pad_token_id": 0}
        calls = [lambda batch, m=model: m.generate(**batch, **settings) for model in (teacher, result.student)]
        return speed_ratios(calls, batches[:5])[1]
    return speed_ratios([lambda batch, m=model: m(**batch) for model in (teacher, result.student)], batches)[1]


def main():
    arguments = parser(__doc__, "the folders sst2 and photos")
    arguments.add_argument("--teachers", nargs="+", choices=TEACHERS, default=list(TEACHERS))
    given = arguments.parse_args()
    texts = read_csv(given.data / "sst2/train.csv").text.tolist()
    photos = [Image.open(path).convert("RGB") for path in sorted(given.data.glob("photos/train/*/*"))[::20]]
    table = []
    for name in given.teachers:
        teacher, rows = TEACHERS[name].from_pretrained(name), photos if "resnet" in name else texts[:120]
        own = {"sequence_level": True, "max_new_tokens": 4, "generations": 0} if teacher.can_generate() else {}
        for speedup in (2, 4, 8):
            data = rows[: len(rows) * 2 // 3]
            result = tutee.distill(name, data=data, speedup=speedup, steps=1, teacher_precision="fp32", **own)
            ratio = measured(teacher, result, rows[len(data) :])
            table.append([name, speedup, f"{ratio:.2f}", f"{ratio / speedup:.0%}", shape_of(result)])
            print(table[-1], flush=True)
    print_table(["teacher", "asked", "measured", "of that", "student"], table)


if __name__ == "__main__":
    main()
