"""How the stores of earlier releases are read. Nothing in them is rewritten.

Costly outputs keep their addresses, through `LEFT_OUT` and `observed_content`. A cheap one whose address has moved is
read where the study's ledger says, until a run renews it.
"""

import json
from collections.abc import Collection
from contextlib import suppress
from pathlib import Path
from typing import Any

from capprov.files.opening import file_digest
from capprov.files.storage import Folder
from capprov.messages import CapprovError
from capprov.schemas import read_columns
from capprov.store import Output, Store, fingerprint
from capprov.store.ledger import Ledger
from capprov.study.loading import Key, StudyFile

LEFT_OUT = {
    "behaviour": False,
    "blank": "auto",
    "chat_template": True,
    "encoding": None,
    "file_share": 1,
    "keep": None,
    "loss": "all",
    "max_docs": None,
    "method": "trackstar",
    "objective": "answer",
    "prompt_fields": [],
    "reserve": None,
    "system_field": None,
    "text": None,
    "until_reliability": None,
    "window": "start",
    "worked": False,
}
"""Entries that older recipes lack, each with the value that was then the only one. A new key joins them."""
_LEFT_OUT_OF_ONE_STAGE: dict[str, dict[str, Any]] = {
    "source_shards": {"exclude": []},
    "whitened_projections": {"method": "kronecker"},
}

_EARLIER_DEFAULTS = {
    "sample.min_tokens": 512,
    "attribution.method": "trackstar",
    "attribution.window": "start",
    "attribution.max_tokens": 1024,
    "attribution.precision": "fp32",
    "attribution.preconditioner.docs": 10_000,
    "attribution.top_k": 100,
    "report.passages": 0,
    "unlearning.null_control": "all_topics",
}
_NOW_FOUND_IN_THE_CORPUS: dict[Key, Any] = {
    ("corpus", "fields", "id"): "id",
    ("corpus", "fields", "text"): "text",
    ("corpus", "loss"): "all",
    ("queries", "chat_template"): False,
    ("evaluation", "chat_template"): False,
}


def as_stored(stage: str, recipe: Any) -> Any:
    """A recipe as it is fingerprinted: without the entries of `LEFT_OUT`, so that its address is the earlier one."""
    if isinstance(recipe, list):
        return [as_stored(stage, value) for value in recipe]
    if not isinstance(recipe, dict):
        return recipe
    left_out = (LEFT_OUT | _LEFT_OUT_OF_ONE_STAGE.get(stage, {})).items()
    return {name: as_stored(stage, value) for name, value in recipe.items() if (name, value) not in left_out}


def observed_content(store: Store, stage: str, folder: Path) -> str:
    """The digest of what an observing stage wrote. If an earlier release saw the same, it is that release's digest."""
    digest = _content_digest(folder, list(Folder(folder).sizes("")))
    if (earlier := store.read_ref(ref := f"contents/{stage}")) is None:
        earlier = {}
        for address in sorted({name.partition("/")[0] for name in store.files.sizes(f"outputs/{stage}")}):
            with suppress(CapprovError):  # a damaged one is made again
                output = Output(store, stage, None, None, address)
                if (content := output.receipt["recipe"]["inputs"]["content"]) == fingerprint(output.receipt["files"]):
                    earlier[_content_digest(output.folder(), output.names)] = content
        store.write_ref(ref, earlier)
    return earlier.get(digest, digest)


def _content_digest(folder: Path, names: list[str]) -> str:
    """A table counts by its rows, since its bytes also depend on the version of pyarrow that wrote it."""
    tables = {name: read_columns(folder / name, None).to_pydict() for name in names if name.endswith(".parquet")}
    return fingerprint({name: tables[name] if name in tables else file_digest(folder / name) for name in names})


class ChangedDefaults(CapprovError):
    """A run would take every gradient again, only because the study leaves out keys whose defaults have changed."""

    def __init__(self, earlier: dict[Key, Any]) -> None:
        lines = (f"\n  {'.'.join(key)}: {json.dumps(value)}" for key, value in earlier.items())
        super().__init__(
            "an earlier capprov scored this study, and these defaults have changed since. To keep the results and "
            f"take no gradient again, write the earlier values into the study file:{''.join(lines)}\n"
            "To score it with today's defaults, give the study a new `name`. CHANGELOG.md says what they are."
        )


def changed_defaults(file: StudyFile, ledger: Ledger, found: Collection[Key]) -> dict[Key, Any]:
    """The earlier values of the changed defaults that a study relies on, if an earlier release took its gradients.

    `found` are the keys for which the corpus gives a default.
    """
    if not any(ledger.released_output("query_gradients", key) for key in ledger.keys("query_gradients")):
        return {}
    today, earlier = file.study(), {tuple(key.split(".")): value for key, value in _EARLIER_DEFAULTS.items()}
    if not (today.sample.tokens_per_bin or today.sample.proportional_docs):
        earlier["sample", "docs_per_bin"] = 500
    for section in ("benchmarks", "probes"):
        earlier |= {(section, name, "limit"): None for name in getattr(today, section)}
    if any(own.queries.objective == "answer" for own in today.query_sets.values()) and _had_solutions(ledger):
        earlier["queries", "worked"] = False
    if not today.unlearning:
        earlier = {key: value for key, value in earlier.items() if key[0] != "unlearning"}
    if (attribution := file.study(earlier).attribution).query_token_limit != attribution.max_tokens:
        earlier["attribution", "max_query_tokens"] = attribution.max_tokens
    then = file.study(earlier).model_dump()
    without = {key: {other: earlier[other] for other in earlier if other != key} for key in earlier}
    changed = {key: value for key, value in earlier.items() if file.study(without[key]).model_dump() != then}
    assumed = (_NOW_FOUND_IN_THE_CORPUS | {key: False for key in found if key[-1] == "behaviour"}).items()
    return changed | {key: value for key, value in assumed if key in found and file.leaves_out(key)}


def _had_solutions(ledger: Ledger) -> bool:
    outputs = (ledger.released_output("benchmark_items", key) for key in ledger.keys("benchmark_items"))
    sets = (json.loads(output.file("items.json").read_bytes()) for output in outputs if output)
    return any(item.get("rationale") for own in sets for item in own["items"])
