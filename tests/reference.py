"""The definition, computed the slow way in float64, with none of the product's code."""

import math
from types import SimpleNamespace

import numpy as np
import torch


def fit(states):
    count = len(states)
    distances = np.sort(torch.pdist(torch.as_tensor(states).double().cpu()).numpy())

    def slope(last_rank):
        radii = np.geomspace(distances[9], distances[last_rank - 1], 64)
        return np.polyfit(np.log(radii), np.log(np.searchsorted(distances, radii, side="right")), 1)[0]

    last = (count - 1) // 2
    return SimpleNamespace(
        dimension=slope(last),
        wide=slope(min(50 * count, len(distances) // 10)),
        radius=distances[last - 1] / np.median(distances),
        distances=distances,
    )


@torch.no_grad()
def measure(compute_logits, ids, context, bos=None):
    """`compute_logits` maps [batch, length] ids to real logits."""
    ids = torch.as_tensor(ids)
    span = min(context - (bos is not None), len(ids))
    windows = ids.unfold(0, span, 1)
    if bos is not None:
        windows = torch.cat([torch.full((len(windows), 1), bos), windows], dim=1)
    rows = [compute_logits(windows[:1])[0, -span:]] + [
        compute_logits(batch)[:, -1] for batch in windows[1:].split(64) if len(batch)
    ]
    states = torch.cat(rows).double().cpu().log_softmax(1)
    perplexity = math.exp(-states[torch.arange(len(ids) - 1), ids[1:]].mean())
    firsts = {}
    for position in range(len(ids)):
        firsts.setdefault(tuple(ids[max(0, position + 1 - span) : position + 1].tolist()), position)
    result = fit(states[list(firsts.values())][:, states.isfinite().any(0)])
    result.perplexity, result.states, result.points = perplexity, states, len(firsts)
    return result
