"""Imports point one way, and the heavy libraries stay where they belong."""

import ast
import subprocess
import sys
from pathlib import Path

ROOT = Path(__file__).parent.parent
SCIENCE = {"corpus", "evaluation", "attribution", "analysis", "unlearning", "report", "example"}
WIRING = {"stages", "exports", "planning", "pipeline", "stage", "status", "__init__"}
SIBLINGS = {("unlearning", "evaluation"), ("report", "analysis")}


def imports():
    """(the importing file's parts, the imported module's parts) for all source files."""
    for path in ROOT.glob("capprov*/**/*.py"):
        source = path.relative_to(ROOT).with_suffix("").parts
        for node in ast.walk(ast.parse(path.read_text())):
            if isinstance(node, ast.ImportFrom):
                yield from ((source, (*node.module.split("."), alias.name)) for alias in node.names)
            elif isinstance(node, ast.Import):
                yield from ((source, tuple(alias.name.split("."))) for alias in node.names)


def allowed(source, target):
    homes = {"bergson": ("capprov", "attribution"), "peft": ("capprov", "unlearning"), "lm_eval": None}
    if target[0] in homes:
        return source[:2] == homes[target[0]]
    if source[0] != "capprov":
        return source[0] == "capprov_assets" or target[0] != "capprov_assets"
    if target[0].startswith(("dagster", "capprov_")):
        return False
    if target[0] != "capprov" or source[1] in WIRING or source[1] == target[1]:
        return True
    if source[1] in SCIENCE and target[1] in WIRING:
        return False
    return target[1] not in SCIENCE or (source[1], target[1]) in SIBLINGS


def test_imports_point_down():
    found = list(imports())
    assert len(found) > 500
    assert [("/".join(source), ".".join(target)) for source, target in found if not allowed(source, target)] == []


def test_the_core_and_the_command_line_load_no_heavy_library():
    code = "import sys, capprov, capprov_assets.cli; print(*sys.modules)"
    loaded = set(subprocess.check_output([sys.executable, "-c", code], text=True).split())
    assert loaded & {"torch", "transformers", "dagster", "bergson", "datasets", "altair"} == set()
