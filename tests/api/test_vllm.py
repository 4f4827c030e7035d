"""A loopback server that answers as vLLM documents `prompt_logprobs`, from a tiny model."""

from pathlib import Path

import pytest
import torch
from api_server import prompt_of
from language_helpers import OPPOSITES, model_and_tokenizer, questions, tokenizer

import tutee
from tutee import TuteeError, losses


@pytest.fixture
def vllm(serve, chat_teacher):
    from transformers import AutoModelForCausalLM

    model, words = AutoModelForCausalLM.from_pretrained(chat_teacher), tokenizer()
    texts = [words.decode([token]) for token in range(len(words))]

    @torch.no_grad()
    def answer(body):
        if "messages" in body:
            return f"it is {OPPOSITES[prompt_of(body).split()[-1]]}"
        ids, scores = body["prompt"], [None]
        for token, own in zip(ids[1:], model(torch.tensor([ids])).logits[0].log_softmax(-1), strict=False):
            shown = [token, *own.topk(body["prompt_logprobs"]).indices.tolist()]
            scores.append({str(n): {"logprob": float(own[n]), "rank": 1, "decoded_token": texts[n]} for n in shown})
        return "", {"prompt_logprobs": scores}

    return serve(answer)


def test_the_bucket_keeps_the_divergence_between_zero_and_the_whole_one():
    student, teacher = torch.randn(2, 50, 30, dtype=torch.float64) * 2
    log_p, ids = teacher.log_softmax(-1).topk(5)
    own, theirs = losses.top_k_buckets(student, ids, log_p)
    shares = [torch.cat([p, 1 - p.sum(1, keepdim=True)], 1) for p in (student.softmax(-1).gather(1, ids), log_p.exp())]
    assert torch.allclose(found := losses.forward_kl(own, theirs), (shares[1] * (shares[1] / shares[0]).log()).sum(1))
    assert ((found >= 0) & (found <= losses.forward_kl(student, teacher))).all()


def test_word_level_targets_are_those_of_the_model_itself_and_are_asked_once(vllm, chat_teacher):
    given = {"data": questions(60), "steps": 1, "batch_size": 64, "teacher_weight": 1, "control": False, "quiet": True}
    given |= {"student": model_and_tokenizer("llama", seed=1), "max_new_tokens": 8}
    local = tutee.distill(chat_teacher, **given).report
    served, again = (tutee.distill("vllm:m", base_url=vllm.url, out=name, **given).report for name in ("out", "again"))
    first = [report["training"]["student"]["losses"][0]["loss"] for report in (served, local)]
    assert 0.98 * first[1] < first[0] <= first[1]
    assert again["teacher_rows_computed"] == 0
    assert "20 likeliest" in Path("out/README.md").read_text()
    assert (
        tutee.train("out/run.yaml", student=given["student"], data=questions(60), out="third").report[
            "teacher_rows_computed"
        ]
        == 0
    )


def test_on_policy_from_prompts_alone(vllm):
    given = {"data": [row["prompt"] for row in questions(60)], "on_policy": 1, "max_new_tokens": 5, "quiet": True}
    report = tutee.distill(
        "vllm:m",
        model_and_tokenizer("llama", seed=1),
        base_url=vllm.url,
        steps=20,
        batch_size=4,
        learning_rate=5e-3,
        **given,
    ).report
    curve = [point["loss"] for point in report["training"]["student"]["losses"]]
    assert sum(curve[-5:]) < sum(curve[:5])
    assert "on-policy" in report["method"]


def test_another_tokenizer_or_another_kind_of_server_is_refused(vllm, serve):
    given = {"data": questions(30), "steps": 1, "quiet": True}
    with pytest.raises(TuteeError, match="their tokenizers differ"):
        tutee.distill(
            "vllm:m", model_and_tokenizer("llama", words=tokenizer(spaces=True, size=320)), base_url=vllm.url, **given
        )
    with pytest.raises(TuteeError, match="gives no prompt_logprobs"):
        tutee.distill("vllm:m", model_and_tokenizer("llama"), base_url=serve(lambda body: "").url, **given)
