"""The untrained student: the user's, one cut from the teacher, or a stated default."""

import copy

import numpy as np

from tutee import options as case
from tutee.data.inputs import Table, Texts
from tutee.data.labels import same_classes, unnamed
from tutee.errors import TuteeError, listed
from tutee.models import hub
from tutee.models.hardware import seeded
from tutee.models.latency import median_ms
from tutee.options import TrainOptions
from tutee.students import cut
from tutee.tasks.classifier import Classifier
from tutee.tasks.module import ModuleClassifier
from tutee.tasks.table import MLPClassifier, new_mlp
from tutee.tasks.text import TextClassifier
from tutee.workflows.opening import Named
from tutee.workflows.scene import Scene

DEFAULT_TEXT_STUDENT = "sentence-transformers/all-MiniLM-L6-v2"
DEFAULT_SPEEDUP = 2.0


def student_cases(scene: Scene, student: Named | None) -> set[str]:
    """The kinds of option that this student adds to the scene's."""
    text = isinstance(scene.rows.inputs, Texts)
    holds = {
        case.WITH_CUT: student is None and isinstance(scene.teachers[0], TextClassifier),
        case.WITH_TRANSFORMERS: text and (student is None or student.is_transformers),
    }
    return {name for name, true in holds.items() if true}


def layers_to_keep(scene: Scene, options: TrainOptions) -> int:
    """The depth of a cut student: given, or the most that meets the budget of parameters or of time."""
    teacher = scene.teachers[0]
    assert isinstance(teacher, TextClassifier)
    if options.student_layers:
        return options.student_layers
    if options.student_parameters:
        return cut.within_parameters(teacher.model, options.student_parameters)
    speedup, row = options.speedup or DEFAULT_SPEEDUP, scene.rows.inputs.typical()

    def measured(model: object) -> float:
        slow, fast = median_ms([teacher.single_call(row), teacher.with_model(model, "").single_call(row)])
        return slow / fast

    layers = cut.deepest(teacher.model, lambda model: measured(model) >= speedup)
    if layers is None:
        reached = (
            f"One layer of the teacher is {measured(cut.view(teacher.model, [0])):.1f} times faster, not {speedup:g}."
        )
        if options.speedup:
            raise TuteeError(f"{reached} Lower --speedup, or name a narrower model with --student.")
        scene.note(reached)
    return layers or 1


def new_student(scene: Scene, options: TrainOptions, training_rows: np.ndarray) -> Classifier:
    """All that is random in it follows from the seed."""
    teacher, inputs, classes = scene.teachers[0], scene.rows.inputs, scene.classes
    text = isinstance(inputs, Texts)
    with seeded(options.seed):
        if options.student is None and isinstance(teacher, TextClassifier):
            layers = layers_to_keep(scene, options)
            name = f"{teacher.name}, cut to {layers} of {cut.depth(teacher.model)} layers"
            student: object = teacher.with_model(copy.deepcopy(cut.view(teacher.model, range(layers))), name)
        elif options.student is None and not text:
            model = new_mlp(inputs.take(training_rows), classes, scene.multi_label, teacher.size()[0])
            student = MLPClassifier(model, "MLP", scene.device)
        else:
            given = DEFAULT_TEXT_STUDENT if options.student is None else options.student
            student = Named.of(given, "student").open(options, scene.device, text, getattr(teacher, "tokenizer", None))
        assert isinstance(student, Classifier)
        student.multi_label = scene.multi_label
        if isinstance(student, TextClassifier):
            hub.relabel(student.model, student.classes or [], classes, scene.multi_label)
            student.dropout = options.dropout
        elif isinstance(student, ModuleClassifier):
            _check_module(student, scene)
    student.classes = classes
    return student


def _check_module(student: ModuleClassifier, scene: Scene) -> None:
    classes, own = scene.classes, student.classes
    count = student.dry_run(scene.rows.inputs, "Remove the student's last layer.")
    if count != len(classes):
        raise TuteeError(f"The student has {count} outputs, and the teacher has {len(classes)} classes.")
    if hub.is_transformers(student.model):
        hub.relabel(student.model, own or classes, classes, scene.multi_label)
    elif own and own != classes and not unnamed(own):
        problem = "in another order than" if same_classes(own, classes) else "and not"
        raise TuteeError(f"The student has the classes {listed(own)}, {problem} {listed(classes)}.")
    if not any(parameter.requires_grad for parameter in student.parameters()):
        raise TuteeError("The student has no parameter that can be trained.")
    if isinstance(scene.rows.inputs, Table):
        student.feature_columns = scene.rows.columns
