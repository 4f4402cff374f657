"""Computes a distribution's entropy without modifying the job's object, running its code or synchronizing."""

from __future__ import annotations

import torch
from torch import distributions

# The other classes wrap one of these, synchronize with the device, or have no closed form.
_SUPPORTED_CLASSES = (
    distributions.Bernoulli,
    distributions.Categorical,
    distributions.Dirichlet,
    distributions.Exponential,
    distributions.Gamma,
    distributions.Laplace,
    distributions.MultivariateNormal,
    distributions.Normal,
    distributions.Uniform,
)
# The computation allocates a few temporaries of this size.
_MAX_ELEMENTS = 1 << 20


def compute_entropy(distribution: distributions.Distribution) -> torch.Tensor | None:
    """Called from Distribution.__init__, when only the parameters are set. A subclass counts as torch's class."""
    base_class = next((base_class for base_class in _SUPPORTED_CLASSES if isinstance(distribution, base_class)), None)
    parameters = {name: value for name, value in vars(distribution).items() if isinstance(value, torch.Tensor)}
    is_plain = all(type(value) in (torch.Tensor, torch.nn.Parameter) for value in parameters.values())
    if (
        base_class is None
        or not is_plain
        or not all(0 < value.numel() <= _MAX_ELEMENTS for value in parameters.values())
    ):
        return None
    # Calling the job's own object would cache `probs` or `logits` in it, outside the job's autograd graph.
    clone = object.__new__(base_class)
    vars(clone).update({name: value.detach() for name, value in parameters.items()})
    if base_class is distributions.MultivariateNormal:
        scale_tril, covariance = vars(clone).get("scale_tril"), vars(clone).get("covariance_matrix")
        if scale_tril is None and covariance is None:
            return None
        scale_tril = torch.linalg.cholesky_ex(covariance).L if scale_tril is None else scale_tril
        vars(clone).update(_unbroadcasted_scale_tril=scale_tril, _batch_shape=(), _event_shape=scale_tril.shape[-1:])
    try:
        entropies: torch.Tensor = clone.entropy()
    except (AttributeError, NotImplementedError):  # A subclass that sets other parameters, or a dtype with no kernel.
        return None
    return entropies.float()
