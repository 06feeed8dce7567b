"""The commands that look after a store."""

from pathlib import Path
from typing import Annotated

import typer
from rich.filesize import decimal

from capprov import CapprovError, open_study
from capprov.messages import suggest
from capprov.messages.advice import on_this_study
from capprov.operations.cleaning import find_leftovers, ledgers_named, remove_leftovers
from capprov.operations.pinning import find_pins, fitted_sample, move_pins
from capprov.stages import DEFAULT_ROOT
from capprov.store import Store
from capprov_assets.commands.options import RootOption, StudyArgument


def pins(
    study: StudyArgument = None,
    root: RootOption = None,
    update: Annotated[
        bool, typer.Option("--update", help="Move them to the newest commits, for every study on this store.")
    ] = False,
    only: Annotated[
        list[str] | None, typer.Option(metavar="OWNER/NAME", help="Only this repository. May be repeated.")
    ] = None,
) -> None:
    """Show the Hub commits that the corpus and the models are pinned to, and move them on request."""
    pipeline = open_study(study, root)
    found = find_pins(pipeline)
    names = [pin.repository.repository for pin in found]
    for name in set(only or ()) - set(names):
        raise CapprovError(f"--only: the study reads no repository {name!r}. {suggest(name, names) if names else ''}")
    found = [pin for pin in found if not only or pin.repository.repository in only]
    behind = [pin for pin in found if pin.is_behind]
    if update:
        move_pins(pipeline, behind)
    for pin in found:
        if pin.is_behind:
            state = f"moved to {pin.newest}" if update else f"the Hub has moved on to {pin.newest}"
        else:
            state = "up to date" if pin.commit == pin.newest else "stays, since the model's own files are the same"
        print(f"{pin.repository.kind} {pin.repository.name}: {pin.commit}, {state}")
    if behind:
        advice = "`capprov status` shows what the next run redoes." if update else "Add --update to move them."
        print(on_this_study(advice, study, root))
    elif not found:
        print("The corpus and the models are not on the Hub.")
    if sample := fitted_sample(pipeline):
        print(f"To keep the preconditioner when the corpus changes, set attribution.preconditioner.keep: {sample}")


def clean(
    studies: Annotated[
        list[Path] | None,
        typer.Argument(metavar="[STUDY]...", help="Study files to keep results for, besides those it finds."),
    ] = None,
    root: RootOption = None,
    remove: Annotated[bool, typer.Option("--remove", help="Delete what is listed.")] = False,
    forget: Annotated[
        list[str] | None, typer.Option(metavar="NAME", help="A study that is gone, by name or former path. Repeatable.")
    ] = None,
) -> None:
    """List what no study on the store uses any more, and remove it on request."""
    store = Store(root or DEFAULT_ROOT)
    forgetting = ledgers_named(store, forget or [])
    leftovers = find_leftovers(store, forgetting, studies or [])
    for name, size in leftovers.items():
        print(f"{decimal(size):>10}  {name}", flush=True)
    total = f"{len(leftovers):,} folders, {decimal(sum(leftovers.values()))}"
    if remove:
        remove_leftovers(store, leftovers, forgetting)
        print(f"Removed {total}.")
    else:
        print(f"{total}. Add --remove to delete them." if leftovers else "Nothing to remove.")
