"""A classifier's untrained student: the user's, one cut from the teacher, or a stated default."""

import numpy as np

from tutee import options as case
from tutee.data.inputs import Table
from tutee.data.labels import same_classes, unnamed
from tutee.errors import TuteeError, listed
from tutee.models import hub
from tutee.models.blocks import seeded
from tutee.options import IMAGE, TEXT, TrainOptions
from tutee.students.anatomy import Anatomy
from tutee.tasks.module import ModuleClassifier
from tutee.tasks.network import Network, Pretrained
from tutee.tasks.table import MLPClassifier, new_mlp
from tutee.workflows.opening import Named
from tutee.workflows.scene import Scene
from tutee.workflows.shaping import SIZES

DEFAULT_TEXT_STUDENT = "sentence-transformers/all-MiniLM-L6-v2"


def student_cases(scene: Scene, student: Named | None, options: TrainOptions) -> set[str]:
    """The kinds of option that this student adds to the scene's. An MLP is cut only if a size is asked for."""
    teacher, sized = scene.teachers[0], any(getattr(options, name) for name in SIZES)
    cuts = isinstance(teacher, Pretrained) or (sized and isinstance(teacher, Network) and Anatomy.of(teacher.model))
    if student is None and not cuts and (scene.task == IMAGE or (sized and isinstance(teacher, Network))):
        raise TuteeError(f"A student cannot be cut from {teacher.name}. Name one with --student.")
    holds = {
        case.WITH_CUT: student is None and cuts,
        case.WITH_TRANSFORMERS: scene.task in (TEXT, IMAGE) and (student is None or student.is_transformers),
    }
    return case.holding(holds)


def new_student(scene: Scene, options: TrainOptions, training_rows: np.ndarray, cut: Network | None = None) -> Network:
    """All that is random in it follows from the seed."""
    teacher, inputs, classes = next(iter(scene.teachers), None), scene.rows.inputs, scene.classes
    with seeded(options.seed):
        if cut:
            student: object = cut
        elif options.student is None and scene.task != TEXT:
            model = new_mlp(
                inputs.take(training_rows), classes, scene.multi_label, teacher.size()[0] if teacher else None
            )
            student = MLPClassifier(model, "MLP", scene.device)
        else:
            given = DEFAULT_TEXT_STUDENT if options.student is None else options.student
            student = Named.of(given, "student").open(options, scene.device, scene.task, teacher)
        assert isinstance(student, Network)
        scene.introduce(student)
        student.multi_label, student.plain = scene.multi_label, bool(options.features)
        if isinstance(student, Pretrained):
            student.relabel(classes)
            student.dropout = options.dropout
        elif isinstance(student, ModuleClassifier) and cut:
            student.factory = None
        elif isinstance(student, ModuleClassifier):
            _check_module(student, scene)
        if isinstance(student, ModuleClassifier) and isinstance(inputs, Table):
            student.feature_columns = scene.rows.columns
    student.classes = classes
    return student


def _check_module(student: ModuleClassifier, scene: Scene) -> None:
    classes, own = scene.classes, student.classes
    count = student.dry_run(scene.rows.inputs, "Remove the student's last layer.")
    if count != len(classes):
        raise TuteeError(
            f"The student has {count} outputs, and the {'teacher' if scene.teachers else 'data'} has {len(classes)} "
            f"classes."
        )
    if hub.is_transformers(student.model):
        hub.relabel(student.model, own or classes, classes, scene.multi_label)
    elif own and own != classes and not unnamed(own):
        problem = "in another order than" if same_classes(own, classes) else "and not"
        raise TuteeError(f"The student has the classes {listed(own)}, {problem} {listed(classes)}.")
    if not any(parameter.requires_grad for parameter in student.parameters()):
        raise TuteeError("The student has no parameter that can be trained.")
