"""Whether a document loops, under a model of any size or age.

The fixed limits of `SegmentStatistics.degenerate` hold for a trained model. A small or early one clusters the states
of any text, so its clusters count as a loop only if the text confirms it.
"""

import numpy as np

from geomcallback.geometry.degeneration import SegmentStatistics
from geomcallback.geometry.dimension import DimensionFit
from geomcallback.probe.documents import NGRAM_LENGTH, ProbeDocument

# On four addresses of 1,024 tokens, under pythia-14m and a byte-level Llama of width 16 at steps 5 to 300, prose
# reached at most 0.03 and 0.09. Every 4-token and 40-token loop passed a limit, and a numbered loop did from step 300.
_MAX_REPEATED_NGRAM_FRACTION = 0.25
_MAX_CONTINUATION_AGREEMENT = 0.5


def is_looping(document: ProbeDocument, fit: DimensionFit | None, statistics: SegmentStatistics) -> bool:
    """Return whether the states are clustered, and the text repeats exactly or after the closest pairs."""
    if not (statistics.degenerate and document.has_ids):
        return statistics.degenerate
    agreement = compute_continuation_agreement(document.ids, fit.closest_pairs) if fit else 0
    return document.repeated_ngram_fraction > _MAX_REPEATED_NGRAM_FRACTION or agreement > _MAX_CONTINUATION_AGREEMENT


def compute_continuation_agreement(ids: np.ndarray, pairs: np.ndarray) -> float:
    """Return the fraction of equal tokens among the `NGRAM_LENGTH` that follow the two positions of each pair."""
    following = pairs[:, :, None] + np.arange(1, NGRAM_LENGTH + 1)
    tokens, is_inside = ids[following.clip(max=len(ids) - 1)], (following < len(ids)).all(1)
    return float((tokens[:, 0] == tokens[:, 1])[is_inside].sum() / max(1, is_inside.sum()))
