"""Imports point one way, and the heavy libraries stay where they belong."""

import ast
import re
import subprocess
import sys
from collections import defaultdict
from graphlib import TopologicalSorter
from pathlib import Path

from capprov.stages import all_stages

ROOT = Path(__file__).parent.parent
LAYERS = [
    ["capprov_assets"],
    ["capprov_resources"],
    ["capprov"],
    ["public"],
    ["exports", "planning", "starter"],
    ["operations"],
    ["stages"],
    ["corpus", "evaluation", "attribution", "analysis", "mixing", "unlearning", "report", "example"],
    ["graph"],
    ["models"],
    ["store"],
    ["study"],
    ["schemas"],
    ["files"],
    ["messages"],
]
"""A package imports only from itself and from the lines below its own."""
DEPTH = {package: depth for depth, packages in enumerate(LAYERS) for package in packages}
SCIENCE = LAYERS[DEPTH["corpus"]]
MODULES = {
    ".".join(path.relative_to(ROOT).with_suffix("").parts).removesuffix(".__init__"): path
    for path in ROOT.glob("capprov*/**/*.py")
}


def imports():
    """(the importing module, the imported one), also from inside functions and for type checking."""
    for source, path in MODULES.items():
        for node in ast.walk(ast.parse(path.read_text())):
            if isinstance(node, ast.ImportFrom):
                assert node.level == 0, f"{source} has a relative import"
                names = [f"{node.module}.{alias.name}" for alias in node.names]
                yield from ((source, name if name in MODULES else node.module) for name in names)
            elif isinstance(node, ast.Import):
                yield from ((source, alias.name) for alias in node.names)


IMPORTS = sorted(set(imports()))
OURS = [(source, target) for source, target in IMPORTS if target in MODULES]


def package(module):
    return module.removeprefix("capprov.").split(".")[0]


def test_every_module_is_in_a_layer():
    assert {package(module) for module in MODULES} == set(DEPTH)
    assert [path.name for path in (ROOT / "capprov").glob("*.py")] == ["__init__.py"]


def test_imports_point_down():
    assert len(OURS) > 500
    crossing = [(source, target) for source, target in OURS if package(source) != package(target)]
    assert [(source, target) for source, target in crossing if DEPTH[package(source)] >= DEPTH[package(target)]] == []
    assert [
        (source, target) for source, target in OURS if package(source) in SCIENCE and package(target) == "graph"
    ] == []


def test_no_modules_import_each_other():
    imported = defaultdict(set)
    for source, target in OURS:
        imported[source].add(target)
    assert len(list(TopologicalSorter(imported).static_order())) > 200  # it raises on a cycle


def test_only_the_report_stage_draws():
    drawing = {source for source, target in OURS if package(source) == "stages" and package(target) == "report"}
    assert drawing == {"capprov.stages.report"}


def test_libraries_stay_at_home():
    homes = {
        r"bergson": r"capprov\.attribution\..*",
        r"peft": r"capprov\.unlearning\..*|capprov\.models\.adapters",
        r"altair|vl_convert": r"capprov\.report\..*",
        r"lm_eval": r"",
        r"dagster\w*": r"capprov_\w+.*",
        r"dagster\w*\..+": r"",  # all that is public comes from the top of a package
        r"dagster_webserver|dagster_shared": r"",
    }
    for library, home in homes.items():
        users = {source for source, target in IMPORTS if re.fullmatch(rf"({library})(\..*)?", target)}
        assert [user for user in users if not re.fullmatch(home, user)] == [], library


def test_dagster_is_extended_only_through_its_resources():
    for module, path in MODULES.items():
        if package(module) in ("capprov_assets", "capprov_resources"):
            tree = ast.parse(text := path.read_text())
            bases = {ast.unparse(base) for node in ast.walk(tree) for base in getattr(node, "bases", ())}
            assert bases <= {"dg.ConfigurableResource[None]", "Enum"}, module
            assert not re.search(r"sys\.modules|setattr|(?<!self)\._[a-z]", text), module


def test_the_engine_names_no_stage():
    names = {stage.name for stage in all_stages()}
    for module, path in MODULES.items():
        if package(module) in ("graph", "store", "capprov_resources", "capprov_assets") and "migration" not in module:
            texts = {node.value for node in ast.walk(ast.parse(path.read_text())) if isinstance(node, ast.Constant)}
            assert texts & names == set(), module


def test_the_core_and_the_command_line_load_no_heavy_library():
    code = "import sys, capprov.stages, capprov_assets.cli; capprov.stages.all_stages(); print(*sys.modules)"
    loaded = set(subprocess.check_output([sys.executable, "-c", code], text=True).split())
    assert loaded & {"torch", "transformers", "dagster", "bergson", "datasets", "altair"} == set()


def test_the_code_that_runs_models_needs_only_their_libraries():
    """The GPU benchmark runs where there is little but torch, transformers, peft, numpy, safetensors and rich."""
    modules = [
        *(module for module in MODULES if package(module) == "models"),
        "capprov.corpus.encoders",
        "capprov.evaluation.generation",
        "capprov.evaluation.likelihood",
    ]
    absent = (
        "altair bergson chardet dagster datasets duckdb empath orjson pandas pyarrow pydantic s3fs scipy sklearn "
        "sqlalchemy torchvision upath vl_convert xxhash zstandard"
    )
    code = f"import sys; sys.modules.update(dict.fromkeys({absent!r}.split())); import {', '.join(modules)}"
    subprocess.run([sys.executable, "-c", code], check=True)


def test_the_public_names_are_there():
    code = "from capprov import *; assert Pipeline.run and open_study and CapprovError"
    subprocess.run([sys.executable, "-c", code], check=True)
