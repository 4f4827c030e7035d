"""Loading transformers classifiers, and giving one a head for other classes."""

import copy
import json
import sys
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from importlib import import_module
from pathlib import Path
from typing import Any

import torch
from torch import nn

from tutee.data.labels import class_order, same_classes, unnamed
from tutee.errors import TuteeError, cause, listed, nearest

MULTI_LABEL, SINGLE_LABEL = "multi_label_classification", "single_label_classification"


def is_transformers(value: Any) -> bool:
    """A model, a pipeline or a (model, tokenizer) pair. Asking imports nothing."""
    if "transformers" not in sys.modules:
        return False
    inner = value[0] if isinstance(value, tuple) and len(value) == 2 else value
    lineage = {(kind.__module__.split(".")[0], kind.__name__) for kind in type(inner).__mro__}
    return bool(lineage & {("transformers", "PreTrainedModel"), ("transformers", "Pipeline")})


@contextmanager
def hushed(logging: Any = None) -> Iterator[None]:
    """Without transformers' bars and its notices about new heads, which Tutee checks for itself.

    diffusers has a `logging` of the same kind.
    """
    logging = logging or import_module("transformers.utils.logging")
    verbosity, bars = logging.get_verbosity(), logging.is_progress_bar_enabled()
    logging.set_verbosity_error()
    logging.disable_progress_bar()
    try:
        yield
    finally:
        logging.set_verbosity(verbosity)
        if bars:
            logging.enable_progress_bar()


@contextmanager
def loading(source: Any, what: str) -> Iterator[None]:
    if isinstance(source, str) and source.startswith((".", "/")) and not Path(source).exists():
        raise TuteeError(f"{source} does not exist.")
    with hushed():
        try:
            yield
        except TuteeError:
            raise
        except Exception as error:  # the hub, safetensors and the configs each raise their own kinds
            if isinstance(source, str) and isinstance(error, OSError) and not Path(source).exists():
                guess = nearest(source, (path.name for path in Path().iterdir() if path.is_dir()))
                hint = f" Did you mean {guess}?" if guess else ""
                raise TuteeError(
                    f"There is no folder {source}, and that name cannot be loaded from the hub ({cause(error)}).{hint}"
                ) from error
            name = source if isinstance(source, str) else type(source).__name__
            raise TuteeError(f"{name} cannot be loaded as {what} ({cause(error)}).") from error


def load(
    source: Any, *, trained: bool, trust_remote_code: bool, spare_tokenizer: Any = None, head: str = "Sequence"
) -> tuple[Any, Any]:
    """A classifier of Tutee's own in fp32, and its tokenizer. `spare_tokenizer` serves a student that has none.

    `head` is Sequence, or Token for a tagger.
    """
    with loading(source, "a text classifier" if head == "Sequence" else "a token classifier"):
        model, tokenizer = _load(source, trained, trust_remote_code, spare_tokenizer, head)
    if tokenizer.pad_token is None:
        tokenizer.pad_token = tokenizer.eos_token or tokenizer.unk_token
    if getattr(model.config, "pad_token_id", None) is None:
        model.config.pad_token_id = tokenizer.pad_token_id
    return model.float().eval(), tokenizer


def _load(source: Any, trained: bool, trust: bool, spare_tokenizer: Any, head: str) -> tuple[Any, Any]:
    import transformers

    auto = getattr(transformers, f"AutoModelFor{head}Classification")
    if isinstance(source, str) and Path(source).is_file() and not trained:
        if spare_tokenizer is None:
            raise TuteeError(f"A student from the config {source} takes its teacher's tokenizer, and there is none.")
        config = transformers.AutoConfig.from_pretrained(source, trust_remote_code=trust)
        config.vocab_size, config.pad_token_id = len(spare_tokenizer), spare_tokenizer.pad_token_id
        return auto.from_config(config, trust_remote_code=trust), copy.deepcopy(spare_tokenizer)
    if isinstance(source, str):
        return stored(auto, source, trained, trust), tokenizer_of(source, trust, spare_tokenizer)
    model, tokenizer = own_copy(source, trust, spare_tokenizer)
    return with_head(auto, model, trained), tokenizer


def stored(auto: Any, source: str, trained: bool, trust: bool) -> Any:
    model, report = auto.from_pretrained(source, dtype=torch.float32, output_loading_info=True, trust_remote_code=trust)
    missing = sorted(report["missing_keys"])
    if missing and all(name.startswith("pooler.") for name in missing):  # a backbone that was saved without one
        model.pooler, missing = None, []
    if trained and missing:
        raise TuteeError(f"{source} is not a trained classifier: it lacks {listed(missing, 4)}. Fine-tune it first.")
    return model


def with_head(auto: Any, model: Any, trained: bool) -> Any:
    """The model, if it has the head that `auto` gives. A student without it gets a new one."""
    if type(model).__name__.endswith(auto.__name__.removeprefix("AutoModel")):
        return model
    if model.base_model is not model and type(model).__module__.split(".")[0] != "transformers":
        return model
    if trained:
        raise TuteeError(f"The {type(model).__name__} has no classification head. Give a trained classifier.")
    headed = auto.from_config(model.config)
    headed.base_model.load_state_dict(model.base_model.state_dict(), strict=False)
    return headed


def own_copy(source: Any, trust: bool, spare_tokenizer: Any) -> tuple[Any, Any]:
    """The model and the tokenizer of a model, a pair or a pipeline."""
    if isinstance(source, nn.Module):
        source = source, tokenizer_of(str(source.name_or_path), trust, spare_tokenizer)
    return copy.deepcopy(source if isinstance(source, tuple) else (source.model, source.tokenizer))


def settings_text(model: Any) -> str:
    config = {key: value for key, value in model.config.to_dict().items() if not key.startswith("_")}
    return json.dumps(config, sort_keys=True, default=str)


def tokenizer_of(name: str, trust: bool, spare: Any) -> Any:
    from transformers import AutoTokenizer

    tokenizer = AutoTokenizer.from_pretrained(name, trust_remote_code=trust) if name else None
    # Without tokenizer files, transformers makes one that knows only its special tokens.
    if tokenizer is not None and len(tokenizer) > len(set(tokenizer.all_special_ids)) + 1:
        return tokenizer
    if spare is not None and not name:
        return copy.deepcopy(spare)
    raise TuteeError(f"{name or 'The model'} has no tokenizer. Save one beside it, or give (model, tokenizer).")


def class_names(model: Any) -> list[str]:
    return [str(model.config.id2label[index]) for index in range(model.config.num_labels)]


def relabel(model: Any, own: Sequence[str], classes: Sequence[str], multi_label: bool) -> None:
    """Make the head give `classes`. A head that has them, in any order, is kept; any other starts afresh."""
    path, head = [
        (path, layer)
        for path, layer in model.named_modules()
        if isinstance(layer, nn.Linear) and layer.out_features == len(own)
    ][-1]
    if same_classes(own, classes) or (len(own) == len(classes) and unnamed(own)):
        order = torch.as_tensor(class_order(own, classes, "The student"))
        for parameter in head.parameters():
            parameter.data = parameter.data[order]
    else:
        fresh = nn.Linear(head.in_features, len(classes), bias=head.bias is not None)
        nn.init.normal_(fresh.weight, std=0.02)
        if fresh.bias is not None:
            nn.init.zeros_(fresh.bias)
        model.set_submodule(path, fresh.to(head.weight.device))
    model.num_labels = len(classes)
    if hasattr(model, "timm_model"):
        model.timm_model.num_classes = len(classes)
    model.config.id2label = dict(enumerate(classes))
    model.config.label2id = {name: index for index, name in enumerate(classes)}
    model.config.problem_type = MULTI_LABEL if multi_label else SINGLE_LABEL


def width(model: Any) -> int:
    """Of a model's last hidden state."""
    config = model.config
    return getattr(config, "hidden_size", None) or getattr(config, "hidden_sizes", [0])[-1]


def stacks(model: nn.Module) -> dict[str, nn.ModuleList]:
    """The outermost lists of layers, by path: one, or an encoder's and a decoder's."""
    found: dict[str, nn.ModuleList] = {}
    for path, module in model.named_modules():
        if isinstance(module, nn.ModuleList) and not any(path.startswith(f"{outer}.") for outer in found):
            found[path] = module
    return found


def token_limit(model: Any, tokenizer: Any) -> int:
    """The most tokens that the model can read."""
    positions = getattr(model.config, "max_position_embeddings", 0)
    table = getattr(getattr(model.base_model, "embeddings", None), "position_embeddings", None)
    if getattr(table, "padding_idx", None) is not None:  # RoBERTa counts positions from after its padding id
        positions -= table.padding_idx + 1  # type: ignore[union-attr]
    limits = [limit for limit in (positions, tokenizer.model_max_length) if 0 < limit < 10**7]
    return min(limits, default=512)


def frame(tokenizer: Any) -> tuple[list[int], list[int]]:
    """The special tokens before and after a text."""
    found = tokenizer("a", return_special_tokens_mask=True)
    plain = [place for place, special in enumerate(found["special_tokens_mask"]) if not special]
    return found["input_ids"][: plain[0]], found["input_ids"][plain[-1] + 1 :]
