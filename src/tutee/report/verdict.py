"""The verdict in plain sentences. A difference whose interval holds zero is never called a gain or a loss."""

from tutee.errors import counted
from tutee.metrics import MIN_DIFFERING
from tutee.report.figures import Figures, is_share, points, score, span, unit
from tutee.report.spending import left_out, spent

FEW_ROWS = 100


def verdict(report: Figures) -> list[str]:
    parts = (
        delivery,
        unchanged,
        _quality,
        against_teacher,
        against_control,
        _own_teacher,
        _against_guessing,
        teacher_check,
        _hand_over,
        _truncated,
        left_out,
        spent,
        few_rows,
    )
    return [sentence for part in parts if (sentence := part(report))]


def delivery(report: Figures) -> str:
    if report.get("delivered") != "control":
        return ""
    if "distilled" in report["models"]:
        return "The control clearly beat the distilled student on the validation rows, so it is the model delivered."
    return "The teacher is not used, so the model delivered is the control, trained on your data alone."


def unchanged(report: Figures) -> str:
    history = report.get("training", {}).get("student")
    if not history or history["best_step"]:
        return ""
    return (
        "No step improved on the validation rows, so the student is as it began. Raise --steps, or lower "
        "--learning-rate."
    )


def _own_teacher(report: Figures) -> str:
    if report.get("method") == "mean-teacher":
        return "The teacher was the student's own moving average (Mean Teacher)."
    chosen = [own["blocks"] for own in report.get("exits", ()) if own["chosen"]]
    return "".join(
        f"The student is the exit after block {blocks}, which learnt on by itself after the exits were scored."
        for blocks in chosen
    )


def speed(report: Figures) -> str:
    slow, fast = (report["models"][role]["latency_ms"] for role in ("teacher", "student"))
    if not slow or not fast:
        return ""
    if slow / fast >= 1.1:
        return f" and answers {slow / fast:,.1f} times faster"
    return " and is no faster" if fast / slow < 1.1 else f" and is {fast / slow:,.1f} times slower"


def _quality(report: Figures) -> str:
    metric, teacher, student = report["metric"], report["models"]["teacher"], report["models"]["student"]
    own = f"{score(student['score'], metric)} ({span(student['interval'], metric)})"
    if teacher is None:
        return f"The model's {metric} is {own}."
    if report["reference"] == "teacher":
        also = "" if metric == "agreement" else f" Its {metric} is {own}."
        return (
            f"The student agrees with the teacher on {score(student['agreement'])} of the rows{speed(report)}.{also} "
            "No evaluation row has a label, so this does not say whether either is right."
        )
    if student["score"] >= teacher["score"] or not is_share(metric):
        scores = f"{score(student['score'], metric)} against the teacher's {score(teacher['score'], metric)}"
        return f"The student scores {scores} in {metric}{speed(report)}."
    kept = student["score"] / teacher["score"]
    return f"The student keeps {kept:.{1 if kept > 0.99 else 0}%} of the teacher's {metric}{speed(report)}."


def gap(difference: Figures, metric: str) -> str:
    """Its size and interval, both made positive."""
    sign = 1 if difference["value"] >= 0 else -1
    interval = sorted(sign * bound for bound in difference["interval"])
    return f"{points(abs(difference['value']), metric)}{unit(metric)} ({span(interval, metric)})"


def too_few(difference: Figures) -> bool:
    """Its interval then holds zero by rule."""
    return 0 < difference.get("differing_rows", 0) < MIN_DIFFERING


def unclear(difference: Figures, metric: str, between: str) -> str:
    if too_few(difference):
        rows = counted(difference["differing_rows"], "row")
        return f"There is no clear difference between {between}: they differ on {rows}, which is too few to tell."
    return f"There is no clear difference between {between} ({span(difference['interval'], metric)}{unit(metric)})."


def against_teacher(report: Figures) -> str:
    difference, metric = report["differences"].get("student_minus_teacher"), report["metric"]
    if difference is None:
        return ""
    if not difference["clear"]:
        return unclear(difference, metric, "student and teacher")
    return f"It is {gap(difference, metric)} {'above' if difference['value'] > 0 else 'below'} the teacher."


def against_control(report: Figures) -> str:
    difference, metric = report["differences"].get("distilled_minus_control"), report["metric"]
    if difference is None or unchanged(report):
        return ""
    labels = counted(report["rows"]["labelled"], "label")
    control = (
        f"a copy that was cut, not distilled, and trained on your {labels}"
        if report["cut"]
        else f"training on your {labels} alone"
    )
    if not difference["clear"]:
        return unclear(difference, metric, f"distilling and {control}")
    if difference["value"] > 0:
        return f"The teacher added {gap(difference, metric)} over {control}."
    remedy = " --teacher-weight 0 trains without it." * (report["delivered"] == "student")
    return f"The teacher cost {gap(difference, metric)} against {control}.{remedy}"


def _against_guessing(report: Figures) -> str:
    student, metric = report["models"]["student"], report["metric"]
    if not report["multi_label"] and student["classes_named"] == 1 and sum(map(bool, report["support"])) > 1:
        return "Do not use it: it gives every row the same class."
    if student["interval"][0] <= report["baseline"] < 1:
        baseline = score(report["baseline"], metric)
        return f"It is not clearly better than always giving the commonest answer, which scores {baseline}."
    return ""


def teacher_check(report: Figures) -> str:
    check = report.get("teacher_check")
    return check["reason"] if check and check["rows"] else ""


def _hand_over(report: Figures) -> str:
    pair, metric = report.get("hand_over"), report["metric"]
    if not pair or not pair["share"] or pair["share"] > 0.5 or pair["score"] <= report["models"]["student"]["score"]:
        return ""
    return (
        f"Send the {pair['share']:.{0 if pair['share'] >= 0.01 else 1}%} least confident rows to the teacher "
        f"and the pair's {metric} is {score(pair['score'], metric)}."
    )


def _truncated(report: Figures) -> str:
    rows = counted(report["teacher_truncated"], "evaluation row")
    return f"--max-length cut {rows} for the teacher too, which may do better on whole rows." * bool(
        report["teacher_truncated"]
    )


def few_rows(report: Figures, few: int = FEW_ROWS, noun: str = "row") -> str:
    rows = report["rows"]["scored"]
    return f"All this rests on {counted(rows, f'evaluation {noun}')}, so it is rough." if rows < few else ""
