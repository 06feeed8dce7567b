"""The preconditioner and the normalisation: what turns raw gradients into vectors whose dot product is a score.

Gradients are [examples, projections, modules, size], and second moments [projections, modules, size, size].
"""

from dataclasses import dataclass

import torch
from torch import Tensor

from capprov.messages import Advance

_TINY = 1e-30
_ROUNDING = 1e-6
"""An eigenvalue below this share of its module's largest is fp32 rounding."""


@dataclass(frozen=True)
class Metric:
    normalization: str | None
    whitening: Tensor | None = None  # H^(-1/2)
    scales: Tensor | None = None  # [modules, 1]: each one's length under `per_module`

    def vectors(self, gradients: Tensor) -> Tensor:
        """[examples, projections, modules * size]. A zero gradient gives a zero vector."""
        if self.normalization == "per_module":
            gradients = _unit(gradients, 1 if self.scales is None else self.scales)
        if self.whitening is not None:
            gradients = (gradients.permute(1, 2, 0, 3) @ self.whitening).permute(2, 0, 1, 3)
        return _unit(gradients.flatten(2)) if self.normalization == "global" else gradients.flatten(2)

    @torch.enable_grad()
    def pulled_back(self, query: Tensor, gradient: Tensor) -> Tensor:
        """The weights under which one raw gradient sums to its vector's dot product with `query`."""
        gradient = gradient.detach().requires_grad_()
        return torch.autograd.grad(self.vectors(gradient[None])[0], gradient, query)[0]


def _unit(values: Tensor, scales: Tensor | int = 1) -> Tensor:
    """Autograd takes the length as given, so to it `vectors` is linear."""
    return values / (values.detach().norm(2, -1, keepdim=True).clamp_min(_TINY) / scales)


def add_second_moments(total: Tensor, gradients: Tensor) -> None:
    by_module = gradients.flatten(1, 2).transpose(0, 1)
    total.flatten(0, 1).baddbmm_(by_module.mT, by_module)


@dataclass(frozen=True)
class Mixture:
    whitening: Tensor  # [modules, size, size]
    query_share: float
    components: int


def mix(value: Tensor, query: Tensor, components: int, damping: float, advance: Advance) -> Mixture:
    """H^(-1/2) for one projection, where H mixes the documents' and the queries' mean second moments."""
    from capprov.attribution.library import compute_lambda, invert_psd_matrix

    spectra = [torch.linalg.eigvalsh(moments.double()) for moments in (query, value)]
    # Bergson reads the mix off the eigenvalue at `components`. Past either side's rank that is rounding noise.
    ranks = [int((values > _ROUNDING * values[:, -1:]).sum()) for values in spectra]
    components = max(min(components, *ranks), 1)
    query_eigen, value_eigen = ({"all": (values.flatten(), None)} for values in spectra)
    share = compute_lambda(query_eigen, value_eigen, components)
    whitening = torch.zeros_like(value)  # a module that never has a gradient stays out
    for module, moments in enumerate(share * query + (1 - share) * value):
        if moments.trace() > 0:
            whitening[module] = invert_psd_matrix(moments, damping_factor=damping, power=-0.5)
        advance(1)
    return Mixture(whitening, share, components)
