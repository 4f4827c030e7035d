from tutee.report.figures import Figures


def render_page(report: Figures) -> str:
    return ""
