"""Print results as the Markdown that the docs hold."""

import os
import platform
from collections.abc import Iterable, Sequence
from importlib.metadata import version


def table(title: str, columns: Sequence[str], rows: Iterable[Sequence[object]]) -> str:
    lines = (f"| {' | '.join(map(str, row))} |" for row in (columns, ["---"] * len(columns), *rows))
    return "\n".join([f"### {title}\n", *lines, ""])


def share(value: float, decimals: int = 0) -> str:
    return f"{value:.{decimals}%}"


def share_of(findings: Iterable[bool], decimals: int = 0) -> str:
    found = list(findings)
    return share(sum(found) / len(found), decimals) if found else "-"


def machine() -> str:
    packages = ", ".join(f"{p} {version(p)}" for p in ("torch", "numpy", "scikit-learn", "flwr"))
    return f"{os.cpu_count()} cores, Python {platform.python_version()}, {packages}\n"
