"""Imports point down the list in docs/architecture.md."""

import ast
import re
import subprocess
import sys
from collections import Counter

import pytest

from tests.support import ROOT

PACKAGE = ROOT / "flwr_nmi"
MODULES = [path for path in PACKAGE.rglob("*.py") if not path.name.startswith("__")]
ROWS = re.findall(r"^\| (`.*?`) \|", (ROOT / "docs" / "architecture.md").read_text(), re.M)
ORDER = [name for row in ROWS for name in re.findall(r"`(\w+)(?:/|\.py)`", row)]


def part_of(path):
    return path.relative_to(PACKAGE).parts[0].removesuffix(".py")


def imports_of(path):
    for node in ast.walk(ast.parse(path.read_text())):
        if isinstance(node, ast.Import):
            yield from (alias.name.split(".") for alias in node.names)
        elif isinstance(node, ast.ImportFrom):
            assert node.level == 0, f"{path} has a relative import"
            yield from ([*node.module.split("."), alias.name] for alias in node.names)


def test_every_part_is_in_the_list():
    assert {part_of(path) for path in MODULES} == set(ORDER)


def test_imports_point_down():
    upward = [
        (str(path.relative_to(PACKAGE)), name[1])
        for path in MODULES
        for name in imports_of(path)
        if name[0] == "flwr_nmi" and ORDER.index(name[1]) < ORDER.index(part_of(path))
    ]
    assert upward == []


def test_no_import_is_hidden_in_a_string():
    assert [
        path for path in MODULES if re.search("import_module|__import__", path.read_text())
    ] == []


@pytest.mark.parametrize(
    ("library", "allowed"),
    [
        ("flwr", {"flower", "demo"}),
        ("plotly", {"views"}),
        ("torch", {"backend", "runtime", "monitor", "flower", "demo"}),
    ],
)
def test_a_library_stays_in_its_place(library, allowed):
    users = {part_of(path) for path in MODULES for name in imports_of(path) if name[0] == library}
    assert users == allowed


def test_an_app_bundle_keeps_all_but_the_reports_templates():
    """Flower 1.22 bundles nothing but .py, .toml and .md files."""
    files = (path for path in PACKAGE.rglob("*.*") if "__pycache__" not in path.parts)
    dropped = {path for path in files if path.suffix not in (".py", ".toml")}
    assert dropped == {*PACKAGE.glob("views/html/templates/**/*.*"), PACKAGE / "py.typed"}


def test_the_name_mod_loads_no_library_that_flower_has_not():
    script = (
        "import sys, flwr.clientapp; before = set(sys.modules); "
        "from flwr_nmi import client_name_mod; "
        "print(*{name.split('.')[0] for name in set(sys.modules) - before})"
    )
    loaded = subprocess.check_output([sys.executable, "-c", script], text=True).split()
    assert set(loaded) - sys.stdlib_module_names == {"flwr_nmi"}


def test_no_two_classes_share_a_name():
    nodes = (node for path in MODULES for node in ast.walk(ast.parse(path.read_text())))
    names = Counter(node.name for node in nodes if isinstance(node, ast.ClassDef))
    assert [name for name, count in names.items() if count > 1] == []


def test_only_the_reader_of_keras_models_imports_keras():
    users = [path.name for path in MODULES for name in imports_of(path) if name[0] == "keras"]
    assert users == ["keras_models.py"]
