"""Progressive distillation of the Fashion-MNIST model of `diffusion_teacher.py`."""

import tempfile
from pathlib import Path

from common import parser, print_table
from fashion import read, teacher_in

import tutee
from tutee.report.diffusion import save_strips


def picture(report, path):
    strips = {f"teacher, {report['models']['teacher']['steps']} steps": report["models"]["teacher"]["picture"]}
    for own in report["stages"][-3:]:
        strips |= {
            f"{name}, {own['steps']}": own[role]["picture"]
            for role, name in (("control", "teacher"), ("student", "student"))
        }
    save_strips(strips, path)


if __name__ == "__main__":
    arguments = parser(__doc__, "Fashion-MNIST's four .gz files")
    arguments.add_argument("--teacher", required=True)
    arguments.add_argument("--out", required=True)
    arguments.add_argument("--steps", type=int, default=300)
    arguments.add_argument("--classifier", type=Path, default=tempfile.mkdtemp(), help="Where the extractor is kept.")
    given = arguments.parse_args()
    images, labels = read(given.data, "train")
    report = tutee.distill(
        given.teacher,
        data=images,
        eval_data=read(given.data, "t10k")[0],
        sampling_steps=1,
        steps=given.steps,
        generations=1000,
        feature_extractor=teacher_in(given.classifier, images, labels),
        out=given.out,
        overwrite=True,
    ).report
    print(report, report["seconds"], sep="\n")
    picture(report, Path(given.out, "stages.png"))
    rows = [
        [own["steps"], *(f"{own[role][key]:.3g}" for key in ("frechet", "score") for role in ("student", "control"))]
        for own in report["stages"]
        if own["student"]
    ]
    print_table(["Steps", "Fréchet, student", "teacher", "Distance, student", "teacher"], rows)
