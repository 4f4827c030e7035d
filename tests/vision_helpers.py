"""Small images and models of them, made on the spot."""

import numpy as np
import torch
from PIL import Image
from torch import nn

COLOURS = ("blue", "green", "red")


def picture(colour, seed, size=(24, 20)):
    """Noise with a cast of the colour."""
    values = np.random.default_rng(seed).integers(0, 120, (size[1], size[0], 3))
    values[..., 2 - COLOURS.index(colour)] += 120
    return Image.fromarray(values.astype(np.uint8))


def write_folder(folder, each, seed=0, flat=False):
    for number in range(each * len(COLOURS)):
        colour = COLOURS[number % len(COLOURS)]
        path = folder / ("" if flat else colour) / f"{number:03}.png"
        path.parent.mkdir(parents=True, exist_ok=True)
        picture(colour, (seed, number)).save(path)
    return folder


def image_model(family, head=True, **settings):
    from transformers import AutoConfig, AutoModel, AutoModelForImageClassification

    torch.manual_seed(0)
    tokens = {"hidden_size": 32, "num_hidden_layers": 2, "num_attention_heads": 2, "image_size": 16, "patch_size": 4}
    sizes = {
        "resnet": {"embedding_size": 16, "hidden_sizes": [32, 64], "depths": [2, 2]},
        "vit": tokens | {"intermediate_size": 64},
        "dinov2": tokens,
    }[family]
    config = AutoConfig.for_model(family, **{"id2label": dict(enumerate(COLOURS))} | sizes | settings)
    return (AutoModelForImageClassification if head else AutoModel).from_config(config).eval()


def processor(family):
    """A ResNet's resizes and crops; the others' squeezes. Their normalisations differ."""
    from transformers import ConvNextImageProcessorPil, ViTImageProcessorPil

    if family == "resnet":
        return ConvNextImageProcessorPil(size={"shortest_edge": 32}, image_mean=[0.4, 0.5, 0.3], image_std=[0.2] * 3)
    return ViTImageProcessorPil(size={"height": 16, "width": 16})


def save_image_model(folder, family, learn=False, **settings):
    model, prepare = image_model(family, **settings), processor(family)
    if learn:
        images = [picture(COLOURS[number % 3], (99, number)) for number in range(30)]
        pixels, optimizer = prepare(images, return_tensors="pt"), torch.optim.Adam(model.parameters(), 3e-3)
        for _ in range(40):
            optimizer.zero_grad()
            nn.functional.cross_entropy(model.train()(**pixels).logits, torch.arange(30) % 3).backward()
            optimizer.step()
    model.eval().save_pretrained(folder)
    prepare.save_pretrained(folder)
    return str(folder)


def convnet(width=8, channels=3):
    torch.manual_seed(0)
    stages = [
        part
        for inputs, outputs in ((channels, width), (width, 2 * width))
        for part in (nn.Conv2d(inputs, outputs, 3, padding=1), nn.BatchNorm2d(outputs), nn.ReLU(True), nn.MaxPool2d(2))
    ]
    return nn.Sequential(*stages, nn.AdaptiveAvgPool2d(1), nn.Flatten(), nn.Linear(2 * width, 3))
