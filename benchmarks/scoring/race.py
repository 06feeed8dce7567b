"""Both sides score the same documents in turns, so that a slow spell of the machine hits both."""

from collections import Counter
from functools import partial

import numpy as np
import torch

from benchmarks.scoring.limit import KERNELS, timed_with_rate
from capprov.messages import console
from capprov.models.products import clock

_TURN_TOKENS = 4096


def race(scorers, peer, batching, documents, passes, preconditioner=None):
    """Seconds of each of our `scorers` and of `bergson`, and figures of the first scorer.

    `passes` lists the vectors of each of Bergson's passes. Ours is one pass, spread over them.
    """
    device, first = peer.model.device, next(iter(scorers))
    seconds, scores, theirs, waiting = Counter(), {}, [], []
    possible = np.zeros(len(KERNELS))  # the FLOPs that each kernel would have done in the first scorer's seconds

    def our_turn(number, rows):
        start = clock(device)
        waiting.extend(row for row in rows if row % len(passes) == number)
        # We wait for a few batches' worth, so that Bergson's batching does not become ours.
        # A GPU has no slow spells, so there we wait for all.
        due = device.type == "cpu" and sum(len(documents[row].ids) for row in waiting) >= _TURN_TOKENS
        if waiting and (due or len(scores) + len(waiting) == len(documents)):
            for name, score in scorers.items():
                took, result, rates = timed_with_rate(partial(score, [documents[row] for row in waiting]), device)
                seconds[name] += took
                if name == first:
                    possible[:] += took * rates
                    scores.update(zip(waiting, result, strict=True))
            waiting.clear()
        seconds["bergson"] -= clock(device) - start

    for number, vectors in enumerate(passes):
        start = clock(device)
        theirs.append(peer.score(documents, vectors, batching, preconditioner, partial(our_turn, number)))
        seconds["bergson"] += clock(device) - start
    console.print(f"{len(passes)} x {len(documents)} pages: " + ", ".join(f"{k} {v:.1f} s" for k, v in seconds.items()))
    ours, theirs = torch.stack([scores[row] for row in range(len(documents))]), torch.cat(theirs, dim=1)
    error = float(((ours - theirs).abs().amax(0) / theirs.abs().amax(0)).max())
    return {**seconds, **dict(zip(KERNELS, possible, strict=True)), "error": error}


def best_batching(work, batchings, device):
    """(seconds, result, batching) of the one that fits and would be fastest if the machine were steady."""
    tries = []
    for batching in batchings:
        try:
            seconds, result, rates = timed_with_rate(partial(work, batching), device)
        except torch.OutOfMemoryError:
            continue
        console.print(f"Bergson with {batching}: {seconds:.1f} s")
        tries.append((seconds * (rates.max() or 1), seconds, result, batching))
    return min(tries, key=lambda attempt: attempt[0])[1:]
