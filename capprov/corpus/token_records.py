"""The documents in a record of token ids, from the columns in which trainers mark padding, packing and loss."""

import re
from collections.abc import Callable
from itertools import compress
from typing import Any

import numpy as np

from capprov.files.tokenized import NO_LOSS

LOSS_MASKS = ("completion_mask", "assistant_masks", "loss_mask", "label_mask")
COLUMNS = ("attention_mask", "labels", "seq_lengths", "cu_seqlens", "position_ids", *LOSS_MASKS)
_WHOLE = re.compile(r"-?\d{1,10}(\.0)?")
Column = Callable[[str], Any]
"""Gives the record's value in a column beside the ids, or None."""


def as_written(path: str, ids: list[Any], column: Column) -> dict[str, Any]:
    """One document, with loss on every token that the attention mask keeps."""
    if (attended := _per_token(column, "attention_mask", len(ids))) is not None:
        ids = list(compress(ids, attended))
    return {"input_ids": _whole_numbers(ids, path, "no token id")}


def as_trained(path: str, values: list[Any], column: Column) -> list[dict[str, Any]]:
    """Each packed document's `input_ids`, and which of them are `trained` on if the record says."""
    attended = _per_token(column, "attention_mask", len(values))
    kept = np.ones(len(values), bool) if attended is None else attended > 0
    ids = np.zeros(len(values), np.int64)
    ids[kept] = _whole_numbers(list(compress(values, kept)), path, "no token id")
    masks = [mask > 0 for name in LOSS_MASKS if (mask := _per_token(column, name, len(ids))) is not None]
    if isinstance(column("labels"), list):  # and not a class's name or number
        masks.append(_labelled(path, ids, kept, _per_token(column, "labels", len(ids), NO_LOSS)))
    columns = {"input_ids": ids} | ({"trained": np.all(masks, 0)} if masks else {})
    pieces = np.split(np.arange(len(ids)), _ends(column, len(ids), attended))[:-1]
    parts = [places[kept[places]] for places in pieces]
    # What is left of a packed record's padding has one token, or no loss.
    whole = [one for one in parts if len(one) > 1 and (not masks or columns["trained"][one].any())] or parts[:1]
    return [{name: own[places].tolist() for name, own in columns.items()} for places in whole]


def _labelled(path: str, ids: np.ndarray, kept: np.ndarray, labels: Any) -> np.ndarray:
    """Labels are the ids themselves, or already shifted to the next token."""
    for own in (labels, np.concatenate([[NO_LOSS], labels[:-1]])):
        if (own == ids)[(trained := (own >= 0) & kept)].all():
            return trained
    raise ValueError(f"`labels` holds other tokens than {path!r}. To put loss on all of them, set corpus.loss: all")


def _ends(column: Column, length: int, attended: np.ndarray | None) -> np.ndarray:
    """Where each packed document ends. What follows the last is padding."""
    for name, to_ends in (("seq_lengths", np.cumsum), ("cu_seqlens", np.unique)):
        if isinstance(values := column(name), list) and values:
            ends = to_ends(_whole_numbers(values, name, "no length"))
            if ends[-1] > length:
                raise ValueError(f"{name} add up to {ends[-1]}, and the record has {length} tokens")
            return ends[ends > 0]
    is_last = np.zeros(max(length - 1, 0), bool)
    if (positions := _per_token(column, "position_ids", length)) is not None:
        is_last = np.diff(positions) <= 0
    elif attended is not None:  # it may number the documents
        is_last = (np.diff(attended) != 0) & (attended[1:] > 1)
    return np.append(np.flatnonzero(is_last) + 1, length)


def _per_token(column: Column, name: str, length: int, least: int = 0) -> np.ndarray | None:
    if (values := column(name)) is None:
        return None
    if not isinstance(values, list) or len(values) != length:
        raise ValueError(f"{name} is not a list as long as the token ids")
    return np.array(_whole_numbers(values, name, "no value of such a column", least), np.int64)


def _whole_numbers(values: list[Any], path: str, otherwise: str, least: int = 0) -> list[int]:
    """Also as `5.0` or `"5"`, as tables that went through pandas or a spreadsheet have them."""
    if set(map(type, values)) == {int} and min(values) >= least and max(values) < 2**32:
        return values
    for value in values:
        if not ((isinstance(value, bool) or _WHOLE.fullmatch(str(value))) and least <= float(value) < 2**32):
            raise ValueError(f"the field {path!r} holds {str(value)[:60]}, which is {otherwise}")
    return [int(float(value)) for value in values]


def without_padding(tokenizer: Any, ids: list[int], trained: list[bool] | None) -> slice:
    """Padding that no attention mask marks. Where it doubles as BOS or EOS, one such token belongs to the text."""
    array, pad = np.array(ids), tokenizer.pad_token_id
    if trained is None:
        before = after = array == pad
    else:
        before, after = (array == pad) & ~np.array(trained, bool), (array == array[-1:]) & ~np.array(trained, bool)
    if after.all():
        return slice(None)
    lead, tail = int(np.argmin(before)), int(np.argmin(after[::-1]))
    lead -= bool(lead and pad == tokenizer.bos_token_id)
    tail -= bool(tail and trained is None and pad == tokenizer.eos_token_id)
    return slice(lead, len(ids) - tail)
