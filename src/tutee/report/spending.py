"""What an API was asked, or would be, in words."""

from tutee.errors import counted
from tutee.report.figures import Figures


def _money(value: float) -> str:
    return f"{value:,.2f}" if value >= 1 else f"{value:.2g}"


def _tokens(figures: Figures) -> str:
    return f"{figures['input_tokens']:,} tokens read and {figures['output_tokens']:,} written"


def spent(report: Figures) -> str:
    if not (api := report.get("api")):
        return ""
    cost = "" if api["cost"] is None else f", which cost {_money(api['cost'])}"
    if not api["requests"]:
        return "The API got no request."
    limited = f"Its rate limit turned {api['turned_away']:,} away; a lower --concurrency would spare those."
    sent = f"The API got {counted(api['requests'], 'request')}, with {_tokens(api)}{cost}."
    return " ".join([sent, *[limited] * bool(api["turned_away"]), *api["notes"]])


def left_out(report: Figures) -> str:
    counts = dict((report.get("api") or {}).get("left_out", {}))
    unasked, sentences = counts.pop("not asked", 0), []
    if unasked:
        sentences.append(f"The budget ended with {counted(unasked, 'row')} not asked.")
    if counts:
        reasons = ", ".join(f"{count:,} {reason}" for reason, count in counts.items())
        sentences.append(f"The teacher's answers to {counted(sum(counts.values()), 'row')} were left out: {reasons}.")
    return " ".join(sentences)


def estimate_text(estimate: Figures) -> str:
    lines = [
        f"{estimate['teacher']} would get {counted(estimate['requests'], 'request')}, with about {_tokens(estimate)} "
        f"(at most {estimate['most_output_tokens']:,}). The cache has {counted(estimate['cached'], 'answer')}."
    ]
    if estimate["cost"] is None:
        lines.append("--input-price and --output-price would give the cost.")
    else:
        lines.append(
            f"That costs about {_money(estimate['cost'])}, or {_money(estimate['most_cost'])} if every answer fills "
            f"its limit."
        )
    if estimate["affordable"] < 1:
        lines.append(f"The budget buys about {estimate['affordable']:.0%} of that.")
    return "\n".join([*lines, "Rows that must be asked again come on top. Nothing was sent."])
