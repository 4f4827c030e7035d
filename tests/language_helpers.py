"""Tiny language models of several families, their tokenizers, and a task that they can learn in seconds."""

import json
import random
from functools import cache

import numpy as np
import torch
from tokenizers import Tokenizer, decoders, models, pre_tokenizers, processors, trainers

from tutee.data.examples import NOTHING, Example, tokens
from tutee.models.language import LanguageModel
from tutee.models.loading import AUTO_CLASSES

OPPOSITES = {"hot": "cold", "big": "small", "up": "down", "wet": "dry", "fast": "slow", "old": "new"}
WORDS = ["please", "tell", "me", "now", "the", "a", "word", "for", "this", "one", "and", "then", "that", "again"]
CHAT = (
    "{% for m in messages %}<|start|>{{ m.role }}\n{{ m.content }}<|end|>\n{% endfor %}"
    "{% if add_generation_prompt %}<|start|>assistant\n{% endif %}"
)
QUICK = {"steps": 3, "batch_size": 4, "generations": 2, "max_new_tokens": 6, "quiet": True}
SIZES = {"hidden_size": 32, "num_attention_heads": 4, "max_position_embeddings": 96, "initializer_range": 0.1}
LLAMA = SIZES | {"intermediate_size": 64, "num_key_value_heads": 2, "head_dim": 8}
BART = {"d_model": 32, "encoder_layers": 2, "encoder_ffn_dim": 64, "decoder_ffn_dim": 64, "init_std": 0.1}
BART |= {"encoder_attention_heads": 4, "decoder_attention_heads": 4, "max_position_embeddings": 96}
FAMILIES = {
    "llama": ("causal-lm", LLAMA),
    "gpt2": ("causal-lm", SIZES),
    "qwen2": ("causal-lm", LLAMA),
    "gemma2": (
        "causal-lm",
        LLAMA | {"sliding_window": 5, "attn_logit_softcapping": 0.5, "final_logit_softcapping": 2.0},
    ),
    "mistral": ("causal-lm", LLAMA | {"sliding_window": 6}),
    "cohere": ("causal-lm", LLAMA | {"logit_scale": 0.5}),
    "phi": ("causal-lm", LLAMA | {"head_dim": 8}),
    "t5": ("seq2seq-lm", {"d_model": 32, "d_kv": 8, "d_ff": 64, "num_heads": 4, "num_layers": 3}),
    "bart": ("seq2seq-lm", BART),
    "bert": ("masked-lm", SIZES | {"intermediate_size": 64}),
    "roberta": ("masked-lm", SIZES | {"intermediate_size": 64}),
    "distilbert": ("masked-lm", SIZES | {"hidden_dim": 64}),
    "bloom": ("causal-lm", {"hidden_size": 32, "n_head": 4, "initializer_range": 0.1}),
}
FAST = [name for name in FAMILIES if name != "bloom"]
GENERATING = [name for name, (kind, _) in FAMILIES.items() if kind != "masked-lm"]


def questions(count, seed=0):
    """Distinct prompts. The answer is the opposite of the last word."""
    draw, found = random.Random(seed), {}
    while len(found) < count:
        word = draw.choice(list(OPPOSITES))
        found[" ".join([*draw.choices(WORDS, k=draw.randint(1, 5)), word])] = f"it is {OPPOSITES[word]}"
    return [{"prompt": prompt, "completion": answer} for prompt, answer in found.items()]


def prose(lines, seed=0):
    return [f"{row['prompt']} so {row['completion']}." for row in questions(lines, seed)]


@cache
def _rules(size, spaces):
    rules = Tokenizer(models.BPE(byte_fallback=spaces))
    marks = ["<pad>", "</s>", "<s>", "<mask>", "<|start|>", "<|end|>"]
    if spaces:  # as SentencePiece writes them
        rules.pre_tokenizer = pre_tokenizers.Metaspace(prepend_scheme="first")
        steps = [decoders.Replace("▁", " "), decoders.ByteFallback(), decoders.Fuse(), decoders.Strip(" ", 1, 0)]
        rules.decoder, marks, alphabet = decoders.Sequence(steps), marks + [f"<0x{b:02X}>" for b in range(256)], []
    else:
        rules.pre_tokenizer, rules.decoder = pre_tokenizers.ByteLevel(add_prefix_space=False), decoders.ByteLevel()
        alphabet = pre_tokenizers.ByteLevel.alphabet()
    trainer = trainers.BpeTrainer(vocab_size=size, special_tokens=marks, initial_alphabet=alphabet, show_progress=False)
    rules.train_from_iterator([*prose(300), "user assistant system"], trainer)
    content = json.loads(rules.to_str())
    content["added_tokens"] = content["added_tokens"][:6]
    return json.dumps(content)


def tokenizer(kind="causal-lm", size=330, spaces=False, template=CHAT):
    """Its padding token is its end token, as many causal models' is."""
    from transformers import PreTrainedTokenizerFast

    rules = Tokenizer.from_str(_rules(size, spaces))
    frame = {"seq2seq-lm": "$A </s>", "masked-lm": "<s> $A </s>"}.get(kind, "<s> $A" if spaces else "$A")
    rules.post_processor = processors.TemplateProcessing(frame, special_tokens=[("</s>", 1), ("<s>", 2)])
    names = {"eos_token": "</s>", "bos_token": "<s>", "mask_token": "<mask>"}
    pad = "</s>" if kind == "causal-lm" else "<pad>"
    chat = template if kind == "causal-lm" else None
    return PreTrainedTokenizerFast(
        tokenizer_object=rules, pad_token=pad, chat_template=chat, model_max_length=90, **names
    )


def model_and_tokenizer(family, layers=2, seed=0, words=None, **changes):
    import transformers

    kind, settings = FAMILIES[family]
    words = words or tokenizer(kind)
    depth = {"t5": "num_decoder_layers", "bart": "decoder_layers"}.get(family, "num_hidden_layers")
    ids = {"pad_token_id": None if kind == "causal-lm" else 0, "eos_token_id": 1, "bos_token_id": 2}
    ids |= {"decoder_start_token_id": 0, "forced_eos_token_id": None} if kind == "seq2seq-lm" else {}
    size = len(words) + 24 * (family in ("qwen2", "t5"))  # heads padded past the tokenizer
    config = transformers.AutoConfig.for_model(family, **{"vocab_size": size, depth: layers} | ids | settings | changes)
    torch.manual_seed(seed)
    model = getattr(transformers, AUTO_CLASSES[kind]).from_config(config).eval()
    with torch.no_grad():
        for name, values in (*model.named_parameters(), *model.named_buffers()):
            if name.endswith("bias") and values.is_floating_point():
                values.normal_(std=0.1)
    return model, words


def wrapped(family, **settings):
    return LanguageModel(*model_and_tokenizer(family, **settings), family, FAMILIES[family][0], torch.device("cpu"))


def saved(folder, pair):
    for part in pair:
        part.save_pretrained(folder)
    return str(folder)


def random_examples(kind, lengths=(9, 40, 4, 17, 17), seed=0):
    """They begin alike, and some of each one's positions are supervised."""
    draw, found = np.random.default_rng(seed), []
    for size in lengths:
        places = np.sort(draw.permutation(size)[: 1 + size // 2])
        source = draw.integers(6, 300, draw.integers(2, 30)) if kind == "seq2seq-lm" else NOTHING
        parts = tokens([7, 8], draw.integers(6, 300, size - 2)), places, draw.integers(6, 300, len(places)), source
        found.append(Example(*map(tokens, parts)))
    return found


def own_logits(model, examples):
    """Each row alone, through the model's own forward."""
    rows = []
    for example in examples:
        ids, source = (torch.tensor(part).long()[None] for part in (example.ids, example.source))
        inputs = {"input_ids": source, "decoder_input_ids": ids} if source.numel() else {"input_ids": ids}
        rows.append(model.model(**inputs).logits[0, example.places, : model.vocabulary])
    return torch.cat(rows)


def educated(family, layers=3, steps=150, words=None):
    """A model that has learnt `questions` by plain transformers code, and its tokenizer."""
    model, words = model_and_tokenizer(family, layers, words=words)
    rows, optimizer = questions(400, seed=99), torch.optim.Adam(model.parameters(), 6e-3)
    for step in range(steps):
        part = random.Random(step).sample(rows, 16)
        if model.config.is_encoder_decoder:
            batch = words(
                [r["prompt"] for r in part],
                text_target=[r["completion"] for r in part],
                padding=True,
                return_tensors="pt",
            )
            batch["labels"][batch["labels"] == 0] = -100
        else:
            chats = [
                [{"role": "user", "content": r["prompt"]}, {"role": "assistant", "content": r["completion"]}]
                for r in part
            ]
            batch = words.apply_chat_template(chats, padding=True, return_tensors="pt")
            batch["labels"] = batch["input_ids"].masked_fill(batch["attention_mask"] == 0, -100)
        optimizer.zero_grad()
        model(**batch).loss.backward()
        optimizer.step()
    return model, words
