"""Opening a chat or NLI model as a classifier."""

from collections.abc import Callable, Sequence

from tutee.data.labels import ClassIndex, same_classes
from tutee.errors import TuteeError, listed
from tutee.models import loading
from tutee.models.hardware import choose_device
from tutee.models.language import LanguageModel
from tutee.models.predictor import Predictor
from tutee.options import DeviceOptions, RunOptions
from tutee.teachers.prompted import ApiClassifier, LocalClassifier, Question
from tutee.teachers.zero_shot import USUAL_HYPOTHESIS, ZeroShot, entailment_columns
from tutee.workflows.buying import Account
from tutee.workflows.opening import Named

PROMPTED = (ApiClassifier, LocalClassifier, ZeroShot)


def open_model(named: Named, kind: str, options: DeviceOptions, spare_tokenizer: object = None) -> LanguageModel:
    if named.is_api:
        raise TuteeError(f"{named.name} is behind an API, so it can only be a teacher.")
    model, tokenizer = loading.load(named.found, kind, options.trust_remote_code, spare_tokenizer)
    return LanguageModel(model, tokenizer, named.name, kind, choose_device(options.device))


def _checked(labels: Sequence[str] | None, name: str) -> list[str]:
    if not labels or len(labels) < 2 or not all(label.strip() for label in labels):
        raise TuteeError(f"{name} chooses among labels. Name two or more, none of them empty: --labels a,b,c.")
    if len({label.casefold() for label in ClassIndex(labels).classes}) < len(labels):
        raise TuteeError(f"The labels {listed(labels)} must differ in more than their case.")
    return list(labels)


def chat_classifier(
    named: Named, labels: Sequence[str] | None, instruction: str | None, options: RunOptions, account: Account
) -> Predictor:
    question = Question(_checked(labels, named.name), instruction)
    if getattr(options, "multi_label", None):
        raise TuteeError(f"{named.name} names one label for a row. For --multi-label take an NLI model as --teacher.")
    if named.is_api:
        return ApiClassifier(account.chat(named.found), question, options.max_new_tokens)
    return LocalClassifier(open_model(named, str(named.task), options), question, options.max_length)


def zero_shot_if_nli(
    teacher: Predictor, labels: Sequence[str] | None, instruction: str | None, note: Callable[[str], None]
) -> Predictor:
    """For single texts, to which an NLI model's own classes do not apply."""
    own = teacher.classes or []
    if not labels or not entailment_columns(own) or same_classes(own, labels):
        return teacher
    if instruction and "{}" not in instruction:
        note(
            f"{teacher.name} follows no instruction, and tests '{USUAL_HYPOTHESIS}' for each label. An --instruction "
            f"with {{}} replaces that."
        )
    return ZeroShot(
        teacher,
        _checked(labels, teacher.name),
        instruction if instruction and "{}" in instruction else USUAL_HYPOTHESIS,
    )
