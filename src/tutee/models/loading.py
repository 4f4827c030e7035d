"""Loading a language model."""

import copy
from pathlib import Path
from typing import Any

from tutee import extras
from tutee.errors import TuteeError, listed
from tutee.models import hub
from tutee.models.kinds import ADAPTER, config_file
from tutee.options import CAUSAL, MASKED, SEQ2SEQ

AUTO_CLASSES = {CAUSAL: "AutoModelForCausalLM", SEQ2SEQ: "AutoModelForSeq2SeqLM", MASKED: "AutoModelForMaskedLM"}


def load(source: Any, kind: str, trust_remote_code: bool, spare_tokenizer: Any = None) -> tuple[Any, Any]:
    """A model of Tutee's own, in the type that it was stored in, and its tokenizer.

    Only a student has a `spare_tokenizer`, and may lack weights.
    """
    with hub.loading(source, f"a {kind.removesuffix('-lm')} language model"):
        import transformers

        auto = getattr(transformers, AUTO_CLASSES[kind])
        if spare_tokenizer is not None and (path := config_file(source)):
            return _fresh(auto, path, kind, spare_tokenizer, trust_remote_code), copy.deepcopy(spare_tokenizer)
        if isinstance(source, str) and Path(source, ADAPTER).is_file():
            return _with_adapters(auto, source, trust_remote_code), hub.tokenizer_of(source, trust_remote_code, None)
        if isinstance(source, str):
            source = str(Path(source).absolute()) if Path(source).is_dir() else source  # adapters will name it
            model, report = auto.from_pretrained(source, output_loading_info=True, trust_remote_code=trust_remote_code)
            if report["missing_keys"] and spare_tokenizer is None:
                raise TuteeError(
                    f"{source} is not a trained language model: it lacks {listed(sorted(report['missing_keys']), 4)}."
                )
            return model, hub.tokenizer_of(source, trust_remote_code, spare_tokenizer)
        if not hub.is_transformers(source):
            raise TuteeError(f"A {type(source).__name__} is not a transformers language model. Give one, or its name.")
        return hub.own_copy(source, trust_remote_code, spare_tokenizer)


def _with_adapters(auto: Any, folder: str, trust_remote_code: bool) -> Any:
    extras.require("lora", f"The adapter in {folder}")
    import peft
    from transformers import GenerationConfig

    name = peft.PeftConfig.from_pretrained(folder).base_model_name_or_path
    base = auto.from_pretrained(name, dtype="float32", trust_remote_code=trust_remote_code)
    if Path(folder, "generation_config.json").is_file():
        base.generation_config = GenerationConfig.from_pretrained(folder)
    return peft.PeftModel.from_pretrained(base, folder).merge_and_unload()


def _fresh(auto: Any, path: Path, kind: str, tokenizer: Any, trust_remote_code: bool) -> Any:
    from transformers import AutoConfig

    config = AutoConfig.from_pretrained(path, trust_remote_code=trust_remote_code)
    config.vocab_size = max(tokenizer.get_vocab().values()) + 1
    config.bos_token_id, config.eos_token_id = tokenizer.bos_token_id, tokenizer.eos_token_id
    # The padding id's embedding is never trained, so it must not be a token that occurs.
    config.pad_token_id = None if kind == CAUSAL else tokenizer.pad_token_id
    if kind == SEQ2SEQ and getattr(config, "decoder_start_token_id", None) is None:
        config.decoder_start_token_id = tokenizer.pad_token_id
    return auto.from_config(config, dtype="float32", trust_remote_code=trust_remote_code)
