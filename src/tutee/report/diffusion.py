"""A diffusion model's report in words, tables and one picture."""

import base64
from io import BytesIO
from pathlib import Path

from tutee.errors import counted
from tutee.report.figures import Figures, count, interval_text, score, span
from tutee.report.verdict import speed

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


def verdict(report: Figures) -> list[str]:
    teacher, student, control = (report["models"][role] for role in ("teacher", "student", "control"))
    gain, steps = report["differences"]["distilled_minus_control"], counted(student["steps"], "step")
    if not gain["clear"]:
        first = (
            f"In {steps} the student is not clearly nearer the teacher's samples than the teacher itself. Raise "
            f"--steps."
        )
    elif gain["value"] > 0:
        first = (
            f"Do not use it: in {steps} the student is further from the teacher's samples than the teacher itself. "
            f"Raise --steps."
        )
    else:
        first = (
            f"In {steps} the student is {-gain['value'] / control['score']:.0%} nearer the teacher's samples than the "
            f"teacher itself."
        )
    apart = f"{score(student['score'], 'distance')} against {score(control['score'], 'distance')}"
    others = f"{frechet(report, control)} for the teacher in {steps}"
    others += f" and {frechet(report, teacher)} in {teacher['steps']}" * (report["reference"] == "data")
    goal = "the data" if report["reference"] == "data" else "the teacher's samples"
    sentences = [
        first,
        f"Its distance to them is {apart}, a difference of {span(gain['interval'], 'distance')}.",
        f"It takes {steps} for the teacher's {teacher['steps']}{speed(report).replace('answers', 'draws')}.",
        f"Its Fréchet distance to {goal} is {frechet(report, student)}, against {others}. The features are "
        f"{report['feature_extractor']}, so this is no FID.",
        f"The guidance of {report['guidance']} is built in, so sample with guidance_scale=1."
        * bool(report["guidance"]),
        f"On {report['rows']['eval']} samples a Fréchet distance runs high, for all three alike."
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
