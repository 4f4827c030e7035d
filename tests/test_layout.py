import ast
from pathlib import Path

import tutee

LAYERS = [
    *(
        "__main__",
        "cli",
        "flags",
        "workflows",
        "synthesis",
        "tasks",
        "objectives",
        "engine",
        "report",
        "teachers",
        "students",
        "models",
    ),
    *("data", "losses", "probes", "text_metrics", "tallies", "metrics", "options", "tracking", "processes"),
    *("extras", "files", "progress", "errors"),
]


def test_imports_point_down():
    root, upward = Path(tutee.__file__).parent, []
    for path in set(root.rglob("*.py")) - {root / "__init__.py"}:
        own = path.relative_to(root).parts[0].removesuffix(".py")
        for node in ast.walk(ast.parse(path.read_text(encoding="utf-8"))):
            if isinstance(node, ast.ImportFrom) and node.module.startswith("tutee"):
                parts = node.module.split(".")[1:2] or [alias.name for alias in node.names]
                upward += [(own, part) for part in parts if part in LAYERS[: LAYERS.index(own)]]
                upward += [(own, part) for part in parts if own == "losses" and part != "losses"]
    assert not upward
