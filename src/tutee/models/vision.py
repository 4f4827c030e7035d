"""Loading a transformers or timm model of images, and its processor."""

import copy
from pathlib import Path
from typing import Any

from torch import nn

from tutee import extras
from tutee.errors import TuteeError
from tutee.models import hub
from tutee.models.kinds import stored_config


def load(source: Any, *, head: bool, trained: bool, trust: bool, spare_processor: Any = None) -> tuple[Any, Any]:
    """A classifier of Tutee's own in fp32, or without a `head` a backbone."""
    from transformers import AutoConfig, AutoModel, AutoModelForImageClassification

    if isinstance(source, str) and "pretrained_cfg" in stored_config(source):
        extras.require("timm", source)
    auto = AutoModelForImageClassification if head else AutoModel
    with hub.loading(source, "a model of images"):
        if isinstance(source, str) and Path(source).is_file() and not trained:
            model = auto.from_config(
                AutoConfig.from_pretrained(source, trust_remote_code=trust), trust_remote_code=trust
            )
            processor = _fitted(spare_processor, model.config)
        elif isinstance(source, str):
            model, processor = hub.stored(auto, source, trained, trust), _processor(source, trust)
        else:
            if isinstance(source, nn.Module):
                name = str(source.name_or_path)
                if not name and trained:
                    raise TuteeError(f"The {type(source).__name__} has no image processor. Give (model, processor).")
                source = source, _processor(name, trust) if name else _fitted(spare_processor, source.config)
            model, processor = copy.deepcopy(
                source if isinstance(source, tuple) else (source.model, source.image_processor)
            )
            model = hub.with_head(auto, model, trained) if head else model.base_model
    return model.float().eval(), processor


def _processor(name: str, trust: bool) -> Any:
    from transformers import AutoImageProcessor

    return AutoImageProcessor.from_pretrained(name, trust_remote_code=trust)


def _fitted(spare: Any, config: Any) -> Any:
    """For new weights: the teacher's processor, or a plain one where the config states a size of its own."""
    from transformers import ViTImageProcessorPil

    side, channels = getattr(config, "image_size", None), getattr(config, "num_channels", 3)
    if side is None and spare is None:
        raise TuteeError(
            "A student with new weights needs image_size in its config, or a teacher's image processor. Or give "
            "(model, processor)."
        )
    if (
        side is None
        and len(getattr(spare, "image_mean", None) or "RGB") == channels
        and not hasattr(spare, "data_config")
    ):
        return copy.deepcopy(spare)
    side = side or 224
    height, width = (side, side) if isinstance(side, int) else side
    middle = [0.5] * channels
    return ViTImageProcessorPil(size={"height": height, "width": width}, image_mean=middle, image_std=middle)
