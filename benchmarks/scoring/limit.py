"""The matmul rate at the very time of a measurement.

On a shared machine the rate drifts by a third within seconds, so one taken before or after a pass says little.
"""

import signal
import time
from functools import partial

import numpy as np
import torch

from capprov.models.products import clock, onednn_product, product

KERNELS = ("torch_mm", "onednn", "capprov_kernel")
_EVERY_SECONDS = 1.0
_PRODUCTS = 2


def timed_with_rate(work, device):
    """(seconds, result, fp32 FLOP/s of each of `KERNELS`, of which some may be the same one).

    A timer interrupts the work to multiply matrices, and that time is taken out. A GPU is steady and asynchronous, so
    there the rates are 0, and the caller measures one apart.
    """
    if device.type == "cuda" or not hasattr(signal, "setitimer"):
        start = clock(device)
        result = work()
        return clock(device) - start, result, np.zeros(len(KERNELS))
    left, right, out = torch.randn(1024, 576), torch.randn(576, 1536), torch.empty(1024, 1536)
    plain, has_onednn = partial(torch.mm, out=out), torch.backends.mkldnn.is_available()
    rates, pauses = [], []

    def rate(multiply):
        multiply(left, right)  # untimed, so that the limit is that of a warm cache
        start = time.perf_counter()
        for _ in range(_PRODUCTS):
            multiply(left, right)
        return _PRODUCTS * 2 * left.numel() * right.shape[1] / (time.perf_counter() - start)

    def sample_and_wait(*_):
        paused = time.perf_counter()
        rates.append([rate(multiply) for multiply in (plain, onednn_product if has_onednn else plain, product)])
        pauses.append(time.perf_counter() - paused)
        signal.setitimer(signal.ITIMER_REAL, _EVERY_SECONDS)

    before = signal.signal(signal.SIGALRM, sample_and_wait)
    start = time.perf_counter()
    try:
        sample_and_wait()
        result = work()
    finally:
        signal.setitimer(signal.ITIMER_REAL, 0)
        signal.signal(signal.SIGALRM, before)
    return time.perf_counter() - start - sum(pauses), result, np.mean(rates, axis=0)
