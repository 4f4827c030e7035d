"""A diffusion model's report in words, tables and one picture."""

import base64
from io import BytesIO
from pathlib import Path

from tutee.errors import counted
from tutee.report.figures import Figures, count, interval_text, score, span
from tutee.report.verdict import speed, too_few

FEW_SAMPLES, ROW_HEIGHT, CAPTION_HEIGHT = 500, 64, 22


def shown_models(report: Figures) -> dict[str, Figures]:
    names = {"teacher": "teacher", "control": "teacher", "student": "student"}
    return {
        f"{name}, {counted(report['models'][role]['steps'], 'step')}": report["models"][role]
        for role, name in names.items()
    }


def frechet(report: Figures, model: Figures) -> str:
    """The teacher's own samples are the reference where there is no data."""
    return (
        "-"
        if report["reference"] == "teacher" and model is report["models"]["teacher"]
        else score(model["frechet"], "frechet")
    )


def model_table(report: Figures) -> list[list[str]]:
    table = [["", "distance to the teacher's", "Fréchet", "parameters", "seconds a sample"]]
    for name, model in shown_models(report).items():
        apart = "-" if model is report["models"]["teacher"] else interval_text(model, "distance")
        table.append(
            [name, apart, frechet(report, model), count(model["parameters"]), f"{model['latency_ms'] / 1000:.3g}"]
        )
    return table


def _headline(report: Figures, steps: str) -> str:
    gain, plain = report["differences"]["distilled_minus_control"], f"the teacher does in {steps}"
    if too_few(gain):
        return f"{counted(report['rows']['eval'], 'sample')} are too few to judge the student. Raise --generations."
    if not gain["clear"]:
        return (
            f"The student is not clearly nearer to the teacher's full samples than the teacher in {steps}. Raise "
            f"--steps."
        )
    if gain["value"] > 0:
        return f"Do not use it: the student lands further from the teacher's full samples than {plain}. Raise --steps."
    share = -gain["value"] / report["models"]["control"]["score"]
    return f"The student comes {share:.0%} nearer to the teacher's full samples than {plain}."


def verdict(report: Figures) -> list[str]:
    teacher, student, control = (report["models"][role] for role in ("teacher", "student", "control"))
    gain, steps = report["differences"]["distilled_minus_control"], counted(student["steps"], "step")
    apart = f"{score(student['score'], 'distance')} against {score(control['score'], 'distance')}"
    apart += f", a difference of {span(gain['interval'], 'distance')}" * (not too_few(gain))
    others = f"{frechet(report, control)} for the teacher in {steps}"
    others += f" and {frechet(report, teacher)} in {teacher['steps']}" * (report["reference"] == "data")
    goal = "the data" if report["reference"] == "data" else "the teacher's samples"
    sentences = [
        _headline(report, steps),
        f"Its distance to the teacher's samples is {apart}.",
        f"It takes {steps} for the teacher's {teacher['steps']}{speed(report).replace('answers', 'draws')}.",
        f"Its Fréchet distance to {goal} is {frechet(report, student)}, against {others}. The features are "
        f"{report['feature_extractor']}, so this is no FID.",
        f"The guidance of {report['guidance']} is built in, so sample with guidance_scale=1."
        * bool(report["guidance"]),
        f"On {report['rows']['eval']} samples every Fréchet distance runs high."
        * (report["rows"]["eval"] < FEW_SAMPLES),
    ]
    return list(filter(None, sentences))


def save_grid(report: Figures, path: Path) -> None:
    if report["models"]["student"]["picture"]:
        save_strips({name: own["picture"] for name, own in shown_models(report).items()}, path)


def save_strips(pictures: dict[str, str], path: Path) -> None:
    from PIL import Image, ImageDraw

    rows = {name: Image.open(BytesIO(base64.b64decode(own))) for name, own in pictures.items()}
    width, height = (
        side * max(1, ROW_HEIGHT // next(iter(rows.values())).height) for side in next(iter(rows.values())).size
    )
    grid = Image.new("RGB", (width, len(rows) * (height + CAPTION_HEIGHT)), "white")
    for number, (name, strip) in enumerate(rows.items()):
        top = number * (height + CAPTION_HEIGHT)
        ImageDraw.Draw(grid).text((2, top + 3), name, "black", font_size=14)
        grid.paste(strip.resize((width, height), Image.Resampling.NEAREST), (0, top + CAPTION_HEIGHT))
    grid.save(path)
