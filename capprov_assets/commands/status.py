"""`capprov status`."""

from capprov import open_study
from capprov.operations.status import study_status
from capprov.operations.summary import bracketed
from capprov.store.migration import ChangedDefaults
from capprov_assets.commands.options import RootOption, StudyArgument


def status(study: StudyArgument = None, root: RootOption = None) -> None:
    """Show each stage's done, failed and missing partitions, and what is out of date and why."""
    stages = study_status(pipeline := open_study(study, root))
    width = max(len(stage.name) for stage in stages)
    print(f"{'asset':{width}}  {'done':>6}  {'failed':>6}  {'missing':>7}")
    for stage in stages:
        missing = len(stage.missing) if stage.keys_known else "?"
        print(f"{stage.name:{width}}  {len(stage.done):6}  {len(stage.failed):6}  {missing:>7}")
    if notes := [f"{stage.name}{bracketed(keys)}: {note}" for stage in stages for note, keys in stage.notes.items()]:
        print("", *notes, sep="\n")
    if isinstance(pipeline.refusal, ChangedDefaults):
        print(f"\nA run stops at once: {pipeline.refusal}")
