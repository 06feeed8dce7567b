"""Runs one yardstick: `python -m benchmarks NAME [OPTIONS]`. Without a name, it lists them all.

Each folder is a yardstick, and its name runs its `run.py`. Its other scripts are named as in `mixture.selection`.
"""

import ast
import runpy
import sys
from pathlib import Path


def scripts() -> dict[str, Path]:
    """Each script's file, by the name that runs it."""
    paths = [path for path in Path(__file__).parent.glob("*/*.py") if '__name__ == "__main__"' in path.read_text()]
    return dict(sorted((f"{path.parent.name}.{path.stem}".removesuffix(".run"), path) for path in paths))


def main() -> None:
    known = scripts()
    if len(sys.argv) > 1 and sys.argv[1] in known:
        path = known[sys.argv.pop(1)]
        runpy.run_module(f"benchmarks.{path.parent.name}.{path.stem}", run_name="__main__", alter_sys=True)
        return
    print(__doc__)
    for name, path in known.items():
        print(f"{name:20}{ast.get_docstring(ast.parse(path.read_text())).splitlines()[0]}")
    if sys.argv[1:] not in ([], ["--help"]):
        sys.exit(f"error: no yardstick is named {sys.argv[1]}")


if __name__ == "__main__":
    main()
