"""How each type of reward follows from the linear predictor f."""

from banditstream.model.likelihoods.base import Likelihood, Noise, Sites
from banditstream.model.likelihoods.binary import Binary
from banditstream.model.likelihoods.count import Count
from banditstream.model.likelihoods.normal import LogNormal, Normal

__all__ = ["LIKELIHOODS", "Likelihood", "Noise", "Sites"]

LIKELIHOODS: dict[str, type[Likelihood]] = {
    "real": Normal,
    "positive": LogNormal,
    "binary": Binary,
    "count": Count,
}
