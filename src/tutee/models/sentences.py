"""Loading a model through sentence-transformers, which gives a bare encoder mean pooling."""

import copy
import tempfile
from pathlib import Path
from typing import Any

from tutee.errors import TuteeError
from tutee.models import hub, kinds


def load(source: Any, trust: bool, spare_tokenizer: Any = None) -> Any:
    """A `SentenceTransformer` of Tutee's own."""
    try:
        from sentence_transformers import SentenceTransformer
    except ImportError:
        raise TuteeError(
            "Embedding models need Tutee's `embeddings` extra: pip install sentence-transformers."
        ) from None
    if kinds.is_a(source, "SentenceTransformer"):
        return copy.deepcopy(source).eval()
    with hub.loading(source, "an embedding model"), tempfile.TemporaryDirectory(ignore_cleanup_errors=True) as folder:
        if not isinstance(source, str) or Path(source).is_file():  # the library reads only names and folders
            model, tokenizer = hub.load(source, trained=False, trust_remote_code=trust, spare_tokenizer=spare_tokenizer)
            for part in (model.base_model, tokenizer):
                part.save_pretrained(folder)
            source = folder
        return SentenceTransformer(source, device="cpu", trust_remote_code=trust).eval()
