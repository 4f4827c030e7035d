import numpy as np
import pytest
import torch
from language_helpers import GENERATING, own_logits, wrapped

from tutee.data.examples import tokens
from tutee.models.dialect import Dialect
from tutee.models.generation import Decoding, generate


def prompts(count=7):
    draw = np.random.default_rng(0)
    return [tokens([9, 8, 7], draw.integers(6, 300, draw.integers(1, 14))) for _ in range(count)]


def answers(model, dialect, asked, decoding, **settings):
    return sorted(generate(model, dialect, asked, decoding, **settings), key=lambda answer: answer.row)


@pytest.mark.parametrize("beams", [1, 3])
@pytest.mark.parametrize("family", GENERATING)
def test_a_batch_gives_what_transformers_gives_each_prompt_alone(family, beams):
    model = wrapped(family)
    dialect = Dialect(model)
    dialect.stops = [dialect.end, *range(10, 300, 9)]  # so that rows end at different times
    found = answers(model, dialect, prompts(), Decoding(12, beams=beams))
    for prompt, answer in zip(prompts(), found, strict=True):
        ids = torch.tensor(prompt).long()[None]
        alone = model.model.generate(
            ids,
            attention_mask=torch.ones_like(ids),
            max_new_tokens=12,
            num_beams=beams,
            eos_token_id=dialect.stops,
            suppress_tokens=model.spare_columns() or None,
        )
        assert answer.ids.tolist() == alone[0, 1 if model.kind == "seq2seq-lm" else len(prompt) :].tolist()


@pytest.mark.parametrize("family", ["llama", "gemma2", "t5"])
def test_the_states_of_generating_are_those_of_a_second_pass(family):
    model = wrapped(family)
    dialect = Dialect(model)
    found = answers(model, dialect, prompts(), Decoding(9), keep_states=True)
    examples = [dialect.example([prompt], [answer.ids]) for prompt, answer in zip(prompts(), found, strict=True)]
    logits = model.head(torch.cat([answer.states for answer in found]))
    torch.testing.assert_close(logits, own_logits(model, examples), atol=1e-4, rtol=1e-4)


def test_prompts_that_need_several_passes_give_the_same_answers(monkeypatch):
    model = wrapped("gemma2")
    whole = answers(model, Dialect(model), prompts(), Decoding(20))
    monkeypatch.setattr("tutee.models.language.CPU_TOKENS", 24)
    monkeypatch.setattr("tutee.models.attention.LINE_STEP", 1)
    parts = answers(model, Dialect(model), prompts(), Decoding(20))
    assert [answer.ids.tolist() for answer in parts] == [answer.ids.tolist() for answer in whole]


def test_finished_rows_leave_the_batch_and_the_shared_start_is_read_once():
    model, shapes = wrapped("llama"), []
    dialect = Dialect(model)
    dialect.stops = list(range(0, 330, 4))
    model.model.get_input_embeddings().register_forward_hook(lambda _, given, __: shapes.append(given[0].shape))
    answers(model, dialect, prompts(30), Decoding(12))
    assert shapes[0] == (1, sum(map(len, prompts(30))) - 3 * 29) and shapes[1][0] > 20 > 10 > shapes[-1][0]


def test_draws_follow_the_models_own_distribution_whatever_its_checkpoint_says():
    model = wrapped("llama", initializer_range=0.4)
    model.model.generation_config.update(do_sample=True, top_k=1, repetition_penalty=5.0)
    dialect, prompt, count = Dialect(model), prompts(1)[0], 3000
    found = answers(model, dialect, [prompt] * count, Decoding(1, 0.7), seeds=[(seed,) for seed in range(count)])
    shares = np.bincount([answer.ids[0] for answer in found], minlength=model.vocabulary) / count
    chances = (own_logits(model, [dialect.example([prompt], [tokens([0])])])[0] / 0.7).softmax(-1).detach().numpy()
    assert chances.max() < 0.8 and np.abs(shares - chances).max() < 0.03


def test_a_rows_draws_do_not_depend_on_its_neighbours():
    model = wrapped("llama")
    dialect, seeds = Dialect(model), [(seed,) for seed in range(7)]
    together = answers(model, dialect, prompts(), Decoding(8, 1.0), seeds=seeds)
    (alone,) = answers(model, dialect, prompts()[4:5], Decoding(8, 1.0), seeds=seeds[4:5])
    assert alone.ids.tolist() == together[4].ids.tolist() != together[3].ids.tolist()


def test_long_prompts_and_answers_stay_within_the_models_positions():
    model = wrapped("gpt2")
    asked = [tokens(np.arange(10, 210)), tokens([9, 9]), tokens(np.arange(10, 70))]
    found = answers(model, Dialect(model), asked, Decoding(500, stops=False))
    assert [len(answer.ids) for answer in found] == [45, 88, 45]
