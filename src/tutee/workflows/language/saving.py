"""A language student as transformers loads it: with the template it was trained in, and stopping where it learnt to."""

import copy
from pathlib import Path
from typing import Any

from tutee.models import hub
from tutee.models.dialect import Dialect
from tutee.models.language import LanguageModel
from tutee.options import CAUSAL, MASKED, SEQ2SEQ

WEIGHT_FILES = ["model.safetensors", "model.safetensors.index.json", "adapter_config.json", "adapter_model.safetensors"]
NO_THINKING = "{% set enable_thinking = enable_thinking | default(false) %}"
"""A student is trained on answers without reasoning, so that is how it should be asked."""
USAGE = {
    CAUSAL: (
        "from transformers import pipeline\n\n"
        'chat = pipeline("text-generation", folder)\n'
        'print(chat([{"role": "user", "content": PROMPT}])[0]["generated_text"][-1]["content"])'
    ),
    "raw text": 'from transformers import pipeline\n\nprint(pipeline("text-generation", folder)("Once upon a time"))',
    SEQ2SEQ: (
        "from transformers import AutoModelForSeq2SeqLM, AutoTokenizer\n\n"
        "model, tokenizer = AutoModelForSeq2SeqLM.from_pretrained(folder), AutoTokenizer.from_pretrained(folder)\n"
        'answer = model.generate(**tokenizer(PROMPT, return_tensors="pt"))[0]\n'
        "print(tokenizer.decode(answer, skip_special_tokens=True))"
    ),
    MASKED: (
        "from transformers import pipeline\n\n"
        'fill = pipeline("fill-mask", folder)\n'
        'print(fill(f"It is a {fill.tokenizer.mask_token} day."))'
    ),
}


def usage(kind: str, has_prompts: bool, instructed: bool) -> str:
    code = USAGE["raw text" if kind == CAUSAL and not has_prompts else kind].replace("PROMPT", '"A prompt."')
    return "# Begin each prompt with the instruction in run.yaml.\n" * instructed + code


def finished(student: LanguageModel, dialect: Dialect, has_prompts: bool, max_new_tokens: int) -> tuple[Any, Any]:
    """The model, set to generate as it was measured, and its tokenizer."""
    from transformers import GenerationConfig

    model, tokenizer = student.model, copy.deepcopy(student.tokenizer)
    if student.kind == CAUSAL and has_prompts and not tokenizer.chat_template:
        tokenizer.chat_template = dialect.template
    if student.kind == CAUSAL and has_prompts and "enable_thinking" in dialect.template:
        tokenizer.chat_template = NO_THINKING + dialect.template.removeprefix(NO_THINKING)
    if student.kind != MASKED:
        model.generation_config = GenerationConfig(
            bos_token_id=tokenizer.bos_token_id,
            eos_token_id=dialect.stops,
            pad_token_id=dialect.end if tokenizer.pad_token_id is None else tokenizer.pad_token_id,
            decoder_start_token_id=dialect.start,
            forced_bos_token_id=dialect.forced,
            suppress_tokens=student.spare_columns() or None,
            max_new_tokens=max_new_tokens,
            do_sample=False,
        )
    return model, tokenizer


def save(folder: Path, model: Any, tokenizer: Any, adapters: Any = None, weights: bool = True) -> None:
    with hub.hushed():
        tokenizer.save_pretrained(folder)
        if weights:
            (adapters or model).save_pretrained(folder)
        elif not adapters:
            model.config.save_pretrained(folder)
        if model.can_generate():
            model.generation_config.save_pretrained(folder)
