"""One document's states and their fit, on the process that owns the document."""

from collections.abc import Sequence
from dataclasses import dataclass

import numpy as np
from torch import Tensor

from geomcallback.errors import NoFitError, NonFiniteError
from geomcallback.geometry.dimension import DimensionFit, fit_documents
from geomcallback.probe.documents import ProbeDocument
from geomcallback.probe.logit_features import LogitFeatures


@dataclass(frozen=True)
class Trajectory:
    """All that a metric can read of one document. The tensors are on the model's device, with a row for each token.

    Attributes:
        document: Its `ids` are the tokens, and its `decode` turns ids into text.
        states: Vectors that have the distances of the log-probabilities.
        features: The head's input (`hidden`), `surprisal` and `mean_logit`. The last surprisal has no target token.
        fitted_positions: The positions that are not repeats.
        fit: The dimension's fit, or None if `fit_error` says why there is none.
    """

    document: ProbeDocument
    states: Tensor
    features: LogitFeatures
    fitted_positions: np.ndarray
    fit: DimensionFit | None
    fit_error: str | None


def fit_trajectories(
    documents: Sequence[ProbeDocument],
    states: Sequence[Tensor],
    features: Sequence[LogitFeatures],
    positions: Sequence[np.ndarray],
) -> list[Trajectory]:
    """Fit the `positions` of all documents in one batch. Raises NonFiniteError if any state is not finite."""
    trajectories = []
    fits = fit_documents(states, positions) if documents else []
    for *inputs, fit in zip(documents, states, features, positions, fits, strict=True):
        if isinstance(fit, NonFiniteError):
            raise fit
        outcome = (None, str(fit)) if isinstance(fit, NoFitError) else (fit, None)
        trajectories.append(Trajectory(*inputs, *outcome))  # type: ignore[arg-type]
    return trajectories
