"""Writes a mixture for a trainer, and its documents. Read once, the folder has the weights' shares and the budget."""

import io
from collections import defaultdict
from collections.abc import Iterator
from contextlib import ExitStack
from dataclasses import dataclass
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
from capprov.messages import CapprovError, console, suggest, tracked
from capprov.mixing import filling
from capprov.mixing.filling import SPARE_RECORDS, sure_to_fit
from capprov.mixing.forms import Encoded, Lines
from capprov.mixing.trainers import MERGED, SEQUENCE_LENGTH, TRAINERS, Blend, Source, file_name, to_merge, weborganizer
from capprov.mixing.weights import Regions
from capprov.models.loading import load_tokenizer
from capprov.schemas import Row
from capprov.schemas.requests import WEIGHTS
from capprov.stages.mixing.mixer import Mixer, MixtureRows
from capprov.stages.models import ModelPins, pinned_model
from capprov.study.mixing import MixtureSettings

# The documents of a packed record share a row, and are written together unless half is copies.
# `before` lags, so that some spare records are drawn.
_ORDER = f"""
CREATE TABLE candidates AS
SELECT *, row_number() OVER drawn AS place,
    coalesce(sum(tokens) OVER (drawn ROWS BETWEEN UNBOUNDED PRECEDING AND {SPARE_RECORDS + 1} PRECEDING), 0) AS before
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
_INDEX = np.dtype([(name, np.int64) for name in ("part", "place", "counted", "tokens", "offset", "bytes")])
"""Of a drawn record. `counted` are its tokens in the corpus manifest, and `tokens` those in the form to write."""


class Draw:
    """Parts are numbered as in `Regions.tokens.flat`. The records that are drawn wait in `spool`, encoded."""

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
        held = np.array(list(map(sure_to_fit, self.sizes, wanted)))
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


FORMATS = ("csv", *TRAINERS, "weborganizer")
_NOTABLE_SHARE = 0.02


def format_named(name: str) -> str:
    """Also as the trainers spell themselves, such as `Megatron-LM`."""
    if (format := name.lower().replace("_", "-").removesuffix("-lm")) not in FORMATS:
        raise CapprovError(f"unknown format {name!r}. {suggest(name, FORMATS)}")
    return format


@dataclass(frozen=True)
class _Written:
    """Each by part, as in `Regions.tokens.flat`."""

    tokens: NDArray
    records: NDArray


class MixtureExport:
    def __init__(
        self,
        pipeline: Pipeline,
        mixer: Mixer,
        settings: MixtureSettings,
        made: MixtureRows,
        format: str,
        sequence_length: int | None,
    ) -> None:
        self.pipeline, self.mixer, self.settings, self.format = pipeline, mixer, settings, format_named(format)
        self.trainer = TRAINERS.get(self.format)
        self.length = sequence_length or min(SEQUENCE_LENGTH, 2 ** max((settings.tokens - 1).bit_length() - 1, 0))
        if sequence_length is not None and not 0 < sequence_length < settings.tokens:
            raise CapprovError(
                f"the sequence length must be above 0 and below the budget of {settings.tokens:,} tokens"
            )
        self.made = made
        structured = bool(pipeline.output("dedup_manifest").facts.get("chats_and_token_records"))
        tokenizer = cache(lambda: load_tokenizer(pinned_model(Reader(pipeline, ModelPins), "documents")))
        self.form = (self.trainer.form if self.trainer else Lines)(
            tokenizer, pipeline.study.corpus.fields.text, structured
        )

    def text(self, documents: Path | None, out: Path | None) -> str:
        """The mixture in its format. It also goes to the file `out`, and its data to the new folder `documents`."""
        folder = documents.absolute() if documents else Path("documents")
        require_apart_from_inputs(self.pipeline, [path for path in (documents, out) if path])
        if out and (out.is_dir() or (documents and out.resolve() in folder.resolve().parents)):
            raise CapprovError(f"{out} is a folder. Name a file for the mixture.")
        with console.capture():  # a format's refusal comes before the long work
            planned = self._whole_sequences(self.made.tokens.ravel(), np.inf)
            text, advice = self._describe(folder, planned)
        with ExitStack() as stack:
            is_inside = bool(out and documents and out.resolve().is_relative_to(folder.resolve()))
            out_draft = stack.enter_context(published(out)) if out and not is_inside else None
            if documents:
                self._require_writable(folder)
                (draft := stack.enter_context(published(folder))).mkdir()
                written = self._write_documents(draft, folder.name)
                require_apart_from_inputs(self.pipeline, [folder / file.name for file in draft.iterdir()])
                text, advice = self._describe(folder, written.tokens, written.records)
                if out and is_inside and (out_draft := draft / out.resolve().relative_to(folder.resolve())).exists():
                    raise CapprovError(f"{out} is where the documents go. Name another file for the mixture.")
            else:
                text, advice = self._describe(folder, planned)
                advice += " The files that it names do not exist yet. --documents DIR writes them." * bool(advice)
            if out_draft:
                out_draft.parent.mkdir(parents=True, exist_ok=True)
                out_draft.write_text(text, encoding="utf-8")
        if advice:
            console.print(advice)
        return text

    def _file_names(self) -> list[str]:
        """For each region."""
        names = [file_name(row, at) for at, row in enumerate(self.made.weights)]
        merged = to_merge(self.made.tokens.sum(1), self.length) & bool(self.trainer)
        return [MERGED if is_merged else name for name, is_merged in zip(names, merged, strict=True)]

    def _whole_sequences(self, wanted: NDArray, most: NDArray | float) -> NDArray:
        """Whole tokens for each part. Where records are cut, a region that has its own file gets whole sequences."""
        tokens = np.minimum(np.diff(wanted.cumsum().round(), prepend=0), np.floor(most)).astype(int).reshape(-1, 2)
        room = np.broadcast_to(most, wanted.shape).reshape(-1, 2) - tokens
        for at, name in enumerate(self._file_names()) if self.trainer and self.form.cuts else ():
            if name != MERGED and self.trainer:
                larger, excess = tokens[at].argmax(), (tokens[at].sum() - self.trainer.extra_tokens) % self.length
                rounds_up = 2 * excess > self.length and self.length - excess <= room[at, larger]
                tokens[at, larger] += rounds_up * self.length - excess
        return tokens.ravel()

    def _describe(self, folder: Path, tokens: NDArray, records: NDArray | None = None) -> tuple[str, str]:
        """The text, and what else a trainer must be told. `records` are there if the documents were written."""
        rows, names, by_region = self.made.weights, self._file_names(), tokens.reshape(-1, 2).sum(1).tolist()
        if self.format == "weborganizer":
            return weborganizer(rows), ""
        if not self.trainer:
            table = pa.Table.from_pylist(rows if records is None else self._as_written(tokens, records), WEIGHTS)
            if records is not None:
                files = [
                    f"{folder / name}.jsonl" if size else None for name, size in zip(names, by_region, strict=True)
                ]
                table = table.append_column("file", pa.array(files, pa.string()))
            CsvWriter(lines := io.StringIO(), table.column_names).add_table(table)
            return lines.getvalue(), ""
        sizes = defaultdict[str, int](int)
        for name, size in zip(names, by_region, strict=True):
            sizes[name] += size
        # A trainer that tokenises for itself has a few more tokens than were counted, so the nearest number will do.
        slack = -self.trainer.extra_tokens if self.form.cuts else self.length // 2
        sources = [Source(folder / name, n, max((n + slack) // self.length, 1)) for name, n in sizes.items() if n]
        text, advice = self.trainer.describe(Blend(sources, self.length, self.settings.tokens, self.form))
        if merged := sum(name == MERGED and size > 0 for name, size in zip(names, by_region, strict=True)):
            advice += f" Regions too small for sequences of that length share the file {MERGED}: {merged:,}."
        return text, advice

    def _as_written(self, tokens: NDArray, records: NDArray) -> list[Row]:
        rows, parts = [], (tokens.reshape(-1, 2), records.reshape(-1, 2), self.made.choice.covered)
        for row, own, count, covered in zip(self.made.weights, *parts, strict=True):
            sizes = {"tokens": own.sum(), "documents": count.sum(), "unscored_tokens": own[~covered].sum()}
            rows.append(row | sizes | {"repeats": own.sum() / max(row["corpus_tokens"], 1)})
        return rows

    def _require_writable(self, folder: Path) -> None:
        if self.pipeline.study.labels.only_sample:
            (found,) = self.pipeline.table("label_summary").to_pylist()
            if found["labelled"] < found["documents"]:
                raise CapprovError(
                    f"choosing a mixture's documents needs the labels of all {found['documents']:,}, and "
                    f"{found['labelled']:,} have them. Set labels.scope: all, with no max_docs, and run again."
                )
        require_new_folder(folder, "documents")

    def _write_documents(self, draft: Path, name: str) -> _Written:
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
        written = _Written(*np.array([(tokens.sum(), len(tokens)) for _, tokens in chosen]).T)
        self._summarize(written)
        draw.records.report(name)
        return written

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
                targets = (
                    self._whole_sequences(wanted, most) if self.form.cuts else filling.reachable(sizes, wanted, most)
                )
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

    def _summarize(self, written: _Written) -> None:
        if not (total := written.tokens.sum()):
            raise CapprovError(f"no whole record fits a budget of {self.settings.tokens:,} tokens. Ask for more.")
        records = written.records.sum()
        console.print(
            f"Wrote {total:,} tokens for a budget of {self.settings.tokens:,}, in {records:,} records with repeats."
        )
        gaps = written.tokens.reshape(-1, 2).sum(1) / total - self.made.tokens.sum(1) / self.settings.tokens
        if (misplaced := np.abs(gaps).sum() / 2) > _NOTABLE_SHARE and not self.form.cuts:
            console.print(
                f"warning: records are written whole, and some regions' are too long for their few tokens. So "
                f"{misplaced:.0%} of the folder is not where the weights put it, most of all for "
                f"{self._region_name(int(np.abs(gaps).argmax()))}. The formats of tokens cut a record to fit."
            )
