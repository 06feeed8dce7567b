"""Writes a mixture for a trainer, and its documents. Read once, the folder has the weights' shares and the budget."""

import io
from collections import Counter, defaultdict
from collections.abc import Iterator
from contextlib import ExitStack, nullcontext
from functools import cache
from pathlib import Path
from typing import IO

import duckdb
import numpy as np
import pyarrow as pa
from numpy.typing import NDArray

from capprov.exports.destinations import require_apart_from_inputs, require_new_folder
from capprov.exports.records import CleanRecords
from capprov.files.database import connect
from capprov.files.writing import CsvWriter, published
from capprov.graph import Reader
from capprov.graph.pipeline import Pipeline
from capprov.messages import CapprovError, console, tracked
from capprov.mixing import filling, trainers
from capprov.mixing.trainers import FORMATS, MERGED, SEQUENCE_LENGTH, Encoded, Lines, Trainer
from capprov.mixing.weights import Regions
from capprov.models.loading import load_tokenizer
from capprov.schemas.requests import WEIGHTS
from capprov.stages.mixing import Mixed, Mixer
from capprov.stages.models import ModelPins, pinned_model

_LAG = filling.SPARE_RECORDS + 1
# The documents of a packed record share a row, and are written together unless half is copies.
# `before` lags, so that some spare records are drawn.
_ORDER = f"""
CREATE TABLE candidates AS
SELECT *, row_number() OVER drawn AS place,
    coalesce(sum(tokens) OVER (drawn ROWS BETWEEN UNBOUNDED PRECEDING AND {_LAG} PRECEDING), 0) AS before
FROM (
    SELECT source_file::VARCHAR AS source_file, source_row, sum(token_count)::BIGINT AS tokens,
           max(2 * region + (token_count >= $floor)::INT) AS part, md5_number($seed || min(doc_id)) AS lot
    FROM manifest JOIN regions ON coalesce(bin_id, 0) = bin LEFT JOIN copies USING (text_hash)
    GROUP BY source_file, source_row
    HAVING 2 * sum(token_count) FILTER (coalesce(first_id, doc_id) = doc_id) > tokens
)
WINDOW drawn AS (PARTITION BY part ORDER BY lot, source_file, source_row)
"""
_NEXT = """
SELECT source_file, source_row, tokens, part, place FROM candidates JOIN reach USING (part)
WHERE before >= reach.old AND before < reach.new
"""
_MARGIN, _MOST_GROWTH = 1.1, 10
_NOTABLE_SHARE = 0.02
_INDEX = np.dtype([(name, np.int64) for name in ("part", "place", "counted", "tokens", "offset", "bytes")])
"""A drawn record's entry. `counted` are its tokens in the corpus manifest, and `tokens` those in the form to write."""


class Draw:
    """Draws records for each part of `Regions.tokens.flat` in a seeded order. They wait in `spool`, encoded."""

    def __init__(
        self, pipeline: Pipeline, regions: Regions, form: Lines, db: duckdb.DuckDBPyConnection, spool: IO[bytes]
    ) -> None:
        """`db` has the views `manifest` and `copies`."""
        self.records, self._form, self._db, self._spool = CleanRecords(pipeline), form, db, spool
        bins, sample = np.flatnonzero(regions.of_bin >= 0), pipeline.study.sample
        db.register("regions", pa.table({"bin": bins, "region": regions.of_bin[bins]}))
        db.execute(_ORDER, {"seed": f"{sample.seed}/", "floor": sample.min_tokens})
        self._reach, self._last = np.zeros(regions.tokens.size), np.full(regions.tokens.size, -1)
        for part, last in db.execute("SELECT part, max(before) FROM candidates GROUP BY part").fetchall():
            self._last[part] = last
        self._index = np.zeros(0, _INDEX)

    @property
    def exhausted(self) -> NDArray:
        """For each part, whether all its records are drawn."""
        return self._reach > self._last

    @property
    def starts(self) -> NDArray:
        """The number of each part's first record."""
        return np.searchsorted(self._index["part"], np.arange(len(self._reach)))

    @property
    def sizes(self) -> list[NDArray]:
        """For each part, the tokens of its records."""
        return np.split(self._index["tokens"], self.starts[1:])

    def totals(self, column: str) -> NDArray:
        """For each part, the sum of its records' `tokens` or `counted`."""
        return np.bincount(self._index["part"], self._index[column], len(self._reach))

    def extend(self, wanted: NDArray) -> bool:
        """Draws more for the parts that lack tokens and have some left. False if there is none."""
        held = np.array(list(map(filling.sure_to_fit, self.sizes, wanted)))
        lacking = (held < wanted) & ~self.exhausted
        if not lacking.any():
            return False
        # The part's yield so far says how far to go, so that a second pass over the files is nearly always the last.
        growth = np.divide(wanted, held, out=np.full(len(held), np.inf), where=held > 0).clip(1, _MOST_GROWTH)
        reach = np.where(lacking, _MARGIN * np.maximum(wanted, growth * self._reach), self._reach)
        self._db.register("reach", pa.table({"part": np.arange(len(reach)), "old": self._reach, "new": reach}))
        places, self._reach = self._db.sql(_NEXT).to_arrow_table(), reach
        known, index = np.column_stack([places[name] for name in ("part", "place", "tokens")]), [self._index]
        for chunk in filter(None, self.records.read(places)):
            own = known[list(chunk)]
            encoded = self._form.encode(list(chunk.values()), own[:, -1].tolist())
            stored = [(tokens, self._spool.tell(), self._spool.write(data)) for data, tokens in encoded]
            index.append(np.column_stack([own, stored]).view(_INDEX).ravel())
        drawn = np.concatenate(index)
        self._index = drawn[np.lexsort((drawn["place"], drawn["part"]))]
        return True

    def pieces(self, records: NDArray, tokens: NDArray) -> Iterator[Encoded]:
        """The bytes of the records with these numbers, each with the tokens to keep of it."""
        offsets, sizes = self._index["offset"], self._index["bytes"]
        for record, kept in zip(records, tokens, strict=True):
            self._spool.seek(offsets[record])
            yield self._spool.read(sizes[record]), int(kept)


class MixtureExport:
    def __init__(self, pipeline: Pipeline, mixer: Mixer, made: Mixed, format: str, length: int | None) -> None:
        self.pipeline, self.mixer, self.made, self.settings = pipeline, mixer, made, made.settings
        self.format, budget = trainers.format_named(format), made.settings.tokens
        if length is not None and not 0 < length < budget:
            raise CapprovError(f"the sequence length must be above 0 and below the budget of {budget:,} tokens")
        length = length or min(SEQUENCE_LENGTH, 2 ** max((budget - 1).bit_length() - 1, 0))
        structured = bool(pipeline.output("dedup_manifest").facts.get("chats_and_token_records"))
        tokenizer = cache(lambda: load_tokenizer(pinned_model(Reader(pipeline, ModelPins), "documents")))
        self.form = FORMATS[self.format](tokenizer, pipeline.study.corpus.fields.text, structured, length, budget)

    def text(self, documents: Path | None, out: Path | None) -> str:
        """The mixture in its format. It also goes to the file `out`, and its data to the new folder `documents`."""
        folder = documents.absolute() if documents else Path("documents")
        require_apart_from_inputs(self.pipeline, [path for path in (documents, out) if path])
        if out and (out.is_dir() or (documents and out.resolve() in folder.resolve().parents)):
            raise CapprovError(f"{out} is a folder. Name a file for the mixture.")
        with console.capture() if documents else nullcontext():  # a format's refusal comes before the long work
            text, advice = self._describe(folder, self._whole_sequences(self.made.tokens.ravel(), np.inf))
        with ExitStack() as stack:
            is_inside = bool(out and documents and out.resolve().is_relative_to(folder.resolve()))
            out_draft = stack.enter_context(published(out)) if out and not is_inside else None
            if documents:
                self._require_writable(folder)
                (draft := stack.enter_context(published(folder))).mkdir()
                text, advice = self._describe(folder, *self._write_documents(draft, folder.name))
                require_apart_from_inputs(self.pipeline, [folder / file.name for file in draft.iterdir()])
                if out and is_inside and (out_draft := draft / out.resolve().relative_to(folder.resolve())).exists():
                    raise CapprovError(f"{out} is where the documents go. Name another file for the mixture.")
            elif advice:
                advice += " The files that it names do not exist yet. --documents DIR writes them."
            if out_draft:
                out_draft.parent.mkdir(parents=True, exist_ok=True)
                out_draft.write_text(text, encoding="utf-8")
        if advice:
            console.print(advice)
        return text

    def _file_names(self) -> list[str]:
        """The name of the file that each region is written to."""
        merged = trainers.to_merge(self.made.tokens.sum(1), self.form.length) & isinstance(self.form, Trainer)
        return [MERGED if merged[at] else trainers.file_name(row, at) for at, row in enumerate(self.made.weights)]

    def _whole_sequences(self, wanted: NDArray, most: NDArray | float) -> NDArray:
        """Whole tokens for each part. Where records are cut, a region that has its own file gets whole sequences."""
        tokens = np.minimum(np.diff(wanted.cumsum().round(), prepend=0), np.floor(most)).astype(int).reshape(-1, 2)
        room, length = np.broadcast_to(most, wanted.shape).reshape(-1, 2) - tokens, self.form.length
        for at, name in enumerate(self._file_names()):
            if self.form.cuts and name != MERGED:
                larger, excess = tokens[at].argmax(), (tokens[at].sum() - self.form.extra_tokens) % length
                rounds_up = 2 * excess > length and length - excess <= room[at, larger]
                tokens[at, larger] += rounds_up * length - excess
        return tokens.ravel()

    def _describe(self, folder: Path, tokens: NDArray, records: NDArray | None = None) -> tuple[str, str]:
        """The text, and what else a trainer must be told. `records` are there if the documents were written."""
        names, tokens = self._file_names(), tokens.reshape(-1, 2)
        sizes = tokens.sum(1)
        if self.format == "weborganizer":
            return trainers.weborganizer(self.made.weights), ""
        if isinstance(self.form, Trainer):
            files = Counter[Path]()
            for name, size in zip(names, sizes.tolist(), strict=True):
                files[folder / name] += size
            text, advice = self.form.describe(+files)
            if merged := np.count_nonzero(sizes[np.equal(names, MERGED)]):
                advice += f" Regions too small for sequences of that length share the file {MERGED}: {merged:,}."
            return text, advice
        columns = pa.Table.from_pylist(self.made.weights, WEIGHTS).to_pydict()
        if records is not None:
            columns |= {
                "tokens": sizes,
                "documents": records.reshape(-1, 2).sum(1),
                "unscored_tokens": (tokens * ~self.made.choice.covered).sum(1),
                "repeats": sizes / np.maximum(columns["corpus_tokens"], 1),
                "file": [f"{folder / name}.jsonl" if size else None for name, size in zip(names, sizes, strict=True)],
            }
        CsvWriter(lines := io.StringIO(), columns).add_table(pa.table(columns))
        return lines.getvalue(), ""

    def _require_writable(self, folder: Path) -> None:
        if self.pipeline.study.labels.only_sample:
            (found,) = self.pipeline.table("label_summary").to_pylist()
            if found["labelled"] < found["documents"]:
                raise CapprovError(
                    f"choosing a mixture's documents needs the labels of all {found['documents']:,}, and "
                    f"{found['labelled']:,} have them. Set labels.scope: all, with no max_docs, and run again."
                )
        require_new_folder(folder, "documents")

    def _write_documents(self, draft: Path, name: str) -> tuple[NDArray, NDArray]:
        """Gives the tokens and the records that were written of each part."""
        tables = {"manifest": "corpus_manifest", "copies": "text_copies"}
        views = {view: self.pipeline.table_files(table) for view, table in tables.items()}
        with connect(views, draft.parent) as db, (draft.parent / "spool").open("w+b") as spool:
            draw = Draw(self.pipeline, self.made.regions, self.form, db, spool)
            chosen, starts, by_file = self._choose(draw), draw.starts, defaultdict(list)
            for part, stem in enumerate(np.repeat(self._file_names(), 2)):
                by_file[stem].append((starts[part] + chosen[part][0], chosen[part][1]))
            rng = np.random.default_rng(abs(self.pipeline.study.sample.seed))
            for stem in tracked("Writing", by_file, "files"):
                records, tokens = np.concatenate(by_file[stem], axis=1)
                if len(order := rng.permutation(len(records))):  # this keeps a record and its repeats apart
                    self.form.write(draft / stem, draw.pieces(records[order], tokens[order]))
        tokens, records = np.array([(tokens.sum(), len(tokens)) for _, tokens in chosen]).T
        self._summarize(tokens.reshape(-1, 2).sum(1), records.sum())
        draw.records.report(name)
        return tokens, records

    def _choose(self, draw: Draw) -> list[tuple[NDArray, NDArray]]:
        """For each part: positions among its records, and the tokens of each.

        Test items show only as records are read. If a part proves to have another size, the weights are found again.
        """
        first, measured = self.made, dict[int, int]()
        while True:
            wanted, sizes, tokens = self.made.tokens.ravel(), draw.sizes, draw.totals("tokens")
            most = self.settings.max_repeats * np.where(draw.exhausted, tokens, self.made.regions.tokens.ravel())
            if found := self._other_sizes(draw, most, measured):
                measured |= found
                self.made = self.mixer.mixture(self.settings, measured)
            elif not draw.extend(wanted):
                cuts = self.form.cuts
                targets = self._whole_sequences(wanted, most) if cuts else filling.reachable(sizes, wanted, most)
                if not draw.extend(targets):
                    break
        if (moved := np.abs(self.made.tokens - first.tokens).sum() / 2 / self.settings.tokens) > _NOTABLE_SHARE / 10:
            console.print(
                f"Some regions proved to have other sizes, so the weights were found again. That moved "
                f"{moved:.1%} of the tokens, and what is written has the new weights.",
                *(
                    f"The predicted effect on {row['benchmark']} is now {row['effect']:+z.2f}."
                    for row in self.made.effects
                    if row["role"] and not row["too_noisy"]
                ),
                *(note for note in self.made.notes if note not in first.notes),
                sep="\n",
            )
        if self.form.cuts:
            return list(map(filling.cut_to_fit, sizes, targets))
        chosen = filling.whole_records(sizes, targets, most)
        return [(positions, own[positions]) for own, positions in zip(sizes, chosen, strict=True)]

    def _other_sizes(self, draw: Draw, most: NDArray, measured: dict[int, int]) -> dict[int, int]:
        """The tokens of the parts that were read to their end, and differ from what the weights assume."""
        wanted, tokens, counted = self.made.tokens.ravel(), draw.totals("tokens"), draw.totals("counted")
        short = np.flatnonzero(draw.exhausted & (wanted > most + 0.5)).tolist()
        if self.pipeline.study.corpus.file_share < 1:
            for part in short:
                raise CapprovError(
                    f"the mixture wants {wanted[part]:,.0f} tokens of {self._region_name(part // 2)}, and the "
                    f"files that corpus.file_share read hold {tokens[part]:,.0f}. Raise that share or lower the budget."
                )
            return {}
        differs = draw.exhausted & ~np.isclose(counted, self.made.regions.tokens.ravel(), _NOTABLE_SHARE)
        sizes = {part: int(counted[part]) for part in np.flatnonzero(differs).tolist() if part not in measured}
        return sizes or {part: int(tokens[part]) for part in short}

    def _region_name(self, region: int) -> str:
        return " × ".join(one for one in self.made.regions.labels[region] if one not in (None, "all")) or "no bin"

    def _summarize(self, tokens: NDArray, records: int) -> None:
        total, budget = tokens.sum(), self.settings.tokens
        if not total:
            raise CapprovError(f"no whole record fits a budget of {budget:,} tokens. Ask for more.")
        console.print(f"Wrote {total:,} tokens for a budget of {budget:,}, in {records:,} records with repeats.")
        gaps = tokens / total - self.made.tokens.sum(1) / budget
        if (misplaced := np.abs(gaps).sum() / 2) > _NOTABLE_SHARE and not self.form.cuts:
            console.print(
                f"warning: records are written whole, and some regions' are too long for their few tokens. So "
                f"{misplaced:.0%} of the folder is not where the weights put it, most of all for "
                f"{self._region_name(int(np.abs(gaps).argmax()))}. The formats of tokens cut a record to fit."
            )
