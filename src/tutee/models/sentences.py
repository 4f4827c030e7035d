"""Loading a model through sentence-transformers, which gives a bare encoder mean pooling."""

import copy
import tempfile
from pathlib import Path
from typing import Any

from tutee import extras
from tutee.models import hub, kinds


def load(source: Any, trust: bool, spare_tokenizer: Any = None) -> Any:
    """A `SentenceTransformer` of Tutee's own."""
    extras.require("embeddings", "An embedding model")
    from sentence_transformers import SentenceTransformer

    if kinds.is_a(source, "SentenceTransformer"):
        return copy.deepcopy(source).eval()
    with hub.loading(source, "an embedding model"), tempfile.TemporaryDirectory(ignore_cleanup_errors=True) as folder:
        if not isinstance(source, str) or Path(source).is_file():  # the library reads only names and folders
            model, tokenizer = hub.load(source, trained=False, trust_remote_code=trust, spare_tokenizer=spare_tokenizer)
            for part in (model.base_model, tokenizer):
                part.save_pretrained(folder)
            source = folder
        return SentenceTransformer(source, device="cpu", trust_remote_code=trust).eval()


def note_activation(model: Any, settings: Any) -> None:
    """Put what a `CrossEncoder` applies to the scores into the model's config, where the library also looks."""
    if isinstance(settings, dict) and settings.get("activation_fn"):
        model.config.sentence_transformers = {"activation_fn": settings["activation_fn"]}


def cross_encoder_parts(whole: Any) -> tuple[Any, Any]:
    model, kind = copy.deepcopy(whole.model), type(whole.activation_fn)
    note_activation(model, {"activation_fn": f"{kind.__module__}.{kind.__name__}"})
    return model, whole.tokenizer
