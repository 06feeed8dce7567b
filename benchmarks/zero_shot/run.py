"""How often zero-shot labels agree with those of WebOrganizer's classifiers on real web pages.

    CAPPROV_REFERENCE_DATA=... python -m benchmarks zero_shot [--pages 1200] [--json]

The first file of pages served to choose the method, so it is left out.
"""

import argparse
import json
import math
import os
import time
from itertools import islice
from pathlib import Path

import numpy as np
import yaml

from capprov.corpus.labels import describe_labels
from capprov.corpus.zero_shot import ZeroShot
from capprov.files.records import read_records
from capprov.models.pins import pin_model
from capprov.study.corpus import EMBEDDING_MODEL
from capprov.study.taxonomy import WEB_ORGANIZER


def _rate(hits: np.ndarray) -> dict[str, float]:
    share = float(hits.mean())
    return {"share": round(share, 3), "margin_95": round(1.96 * math.sqrt(share * (1 - share) / len(hits)), 3)}


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("--pages", type=int, default=1200)
    parser.add_argument("--model", default=EMBEDDING_MODEL)
    parser.add_argument("--json", action="store_true")
    options = parser.parse_args()
    if "CAPPROV_REFERENCE_DATA" not in os.environ:
        parser.error("set CAPPROV_REFERENCE_DATA to the folder that holds corpus/web_pages")
    files = sorted((Path(os.environ["CAPPROV_REFERENCE_DATA"]) / "corpus/web_pages").glob("*.jsonl.gz"))[1:]
    pages = list(islice((record for path in files for _, record in read_records(str(path))), options.pages))
    texts, pin = [page["text"] for page in pages], pin_model(options.model)
    axes = (WEB_ORGANIZER.topics, WEB_ORGANIZER.formats)
    labellers = [ZeroShot(pin, describe_labels(axis, None)) for axis in axes]
    start = time.perf_counter()
    predictions = [labeller.predict(texts, [None] * len(texts)) for labeller in labellers]
    results: dict[str, object] = {"pages": len(pages), "pages_per_second": len(pages) / (time.perf_counter() - start)}
    both = np.ones(len(pages), bool)
    for axis, probabilities in zip(axes, predictions, strict=True):
        expected = np.array([axis.index(page[axis.name]) for page in pages])
        hits = np.argsort(-probabilities, axis=1) == expected[:, None]
        both &= hits[:, 0]
        results[axis.name] = {
            "agreement": _rate(hits[:, 0]),
            "in_top_3": _rate(hits[:, :3].any(axis=1)),
            "commonest_label": _rate(expected == np.bincount(expected).argmax()),
        }
    results["bin"] = {"agreement": _rate(both)}
    print(json.dumps(results) if options.json else yaml.safe_dump(results, sort_keys=False))


if __name__ == "__main__":
    main()
