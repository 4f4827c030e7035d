"""Tutee beside torchdistill on Fashion-MNIST: one pair of ResNets, one recipe, random crops, ten epochs.

It needs an environment with torchvision and torchdistill.
"""

import tempfile
import time

import torch
from common import print_table
from fashion import SCORED, SIDE, STUDENTS, arguments_of, new_model, read, teacher_in
from torch import nn
from torchdistill.core.distillation import DistillationBox
from torchdistill.losses.mid_level import KDLoss
from torchvision import transforms
from transformers import AutoModelForImageClassification

import tutee

ROWS, EPOCHS, BATCH, RATE, TEMPERATURE, WEIGHT = 6400, 10, 64, 3e-3, 4.0, 0.9
TO_TENSOR = [transforms.ToTensor(), transforms.Normalize(0.5, 0.5)]


class Crops(torch.utils.data.Dataset):
    def __init__(self, images, labels):
        self.images, self.labels = images, labels
        self.view = transforms.Compose([transforms.RandomResizedCrop(SIDE, (0.75, 1)), *TO_TENSOR])

    def __len__(self):
        return len(self.images)

    def __getitem__(self, row):
        return self.view(self.images[row]), self.labels[row]


class Logits(nn.Module):
    """With bf16 and channels last, which torchdistill does not arrange itself."""

    def __init__(self, model):
        super().__init__()
        self.model = model.to(memory_format=torch.channels_last)

    def forward(self, pixels):
        with torch.autocast("cpu", torch.bfloat16):
            return self.model(pixels.to(memory_format=torch.channels_last)).logits.float()


def run_peer(teacher, student, data, epochs, workers):
    loader = {"batch_size": BATCH, "num_workers": workers, "persistent_workers": workers > 0}
    loss = KDLoss(".", "output", ".", "output", TEMPERATURE, 1 - WEIGHT)
    decay = {"start_factor": 1.0, "end_factor": 0.0, "total_iters": epochs * len(data[0]) // BATCH}
    config = {
        "num_epochs": epochs,
        "train_data_loader": {
            "dataset_id": "train",
            "sampler": {"class_or_func": torch.utils.data.RandomSampler},
            "kwargs": loader,
        },
        "teacher": {"requires_grad": False, "forward_proc": "forward_batch_only"},
        "student": {"forward_proc": "forward_batch_only"},
        "optimizer": {"key": "AdamW", "kwargs": {"lr": RATE, "fused": True, "weight_decay": 0.0}},
        "scheduler": {"key": "LinearLR", "kwargs": decay, "scheduling_step": 1},
        "criterion": {"key": "WeightedSumLoss", "kwargs": {"sub_terms": {"kd": {"criterion": loss, "weight": 1.0}}}},
    }
    began = time.perf_counter()
    box = DistillationBox(
        Logits(teacher), Logits(student), {"train": Crops(*data)}, config, torch.device("cpu"), None, False, 1
    )
    for epoch in range(epochs):
        box.pre_epoch_process(epoch=epoch)
        for pixels, labels, more in box.train_data_loader:
            box.post_forward_process(loss=box.forward_process(pixels, labels, more))
        box.post_epoch_process()
    return time.perf_counter() - began


@torch.no_grad()
def accuracy(model, images, labels):
    plain = transforms.Compose([transforms.Resize(SIDE), *TO_TENSOR])
    batches = torch.stack(list(map(plain, images))).split(250)
    return (torch.cat([model.eval()(batch).logits for batch in batches]).argmax(1).numpy() == labels).mean()


def main():
    given = arguments_of(__doc__).parse_args()
    images, labels = read(given.data, "train")
    folder, data = teacher_in(given.teacher, images, labels), (images[:ROWS], labels[:ROWS])
    test = [part[:SCORED] for part in read(given.data, "t10k")]
    teacher, (student, _) = AutoModelForImageClassification.from_pretrained(folder), new_model(STUDENTS["ResNet"], 0)
    few = data[0][:1280], data[1][:1280]
    trials = {n: run_peer(teacher, new_model(STUDENTS["ResNet"], 0)[0], few, 1, n) for n in (0, 0, 1, 2)}
    workers = min(trials, key=trials.get)
    runs = {f"torchdistill, {workers} workers": (run_peer(teacher, student, data, EPOCHS, workers), student)}
    recipe = {"epochs": EPOCHS, "batch_size": BATCH, "learning_rate": RATE, "warmup": 0, "clip": 0, "weight_decay": 0}
    recipe |= {"temperature": TEMPERATURE, "teacher_weight": WEIGHT, "validation_share": 0, "control": False}
    for views in (None, 2, EPOCHS):
        with tempfile.TemporaryDirectory() as cache:
            held = images[ROWS : ROWS + 16], labels[ROWS : ROWS + 16]
            own = new_model(STUDENTS["ResNet"], 0)
            result = tutee.distill(folder, own, data=data, eval_data=held, views=views, cache_dir=cache, **recipe)
        print(seconds := result.report["seconds"], flush=True)
        name = f"Tutee, {result.recipe['views']} views{' (default)' * (not views)}"
        runs[name] = seconds["teacher"] + seconds["train"], result.student
    slow = next(iter(runs.values()))[0]
    print_table(
        ["", "images a second", "ratio", "accuracy"],
        [
            [name, f"{ROWS * EPOCHS / s:.0f}", f"{slow / s:.2f}", f"{accuracy(model, *test):.1%}"]
            for name, (s, model) in runs.items()
        ],
    )


if __name__ == "__main__":
    main()
