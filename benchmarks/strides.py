"""`stride="auto"` against the definition, from fresh weights to trained ones, for both kinds of position.

python -m benchmarks.strides [MODEL_TYPE ...]
"""

import sys

import torch

from benchmarks.common import record
from examples import speeches
from geomcallback import measure

STEPS = (0, 64, 128, 256, 512, 1000, 2000)

if __name__ == "__main__":
    _, training, evaluation = speeches.load_data()
    texts = evaluation.view(4, -1)
    for kind in sys.argv[1:] or ("gpt_neox", "gpt2"):
        model = speeches.build_small_model(kind, width=64, seed=5)
        optimizer = torch.optim.AdamW(model.parameters())
        for step in range(STEPS[-1] + 1):
            for context in (32, 128) if step in STEPS else ():
                auto, definition, half_overlap = (
                    measure(model, texts, context=context, stride=stride) for stride in ("auto", 1, context // 2)
                )
                record(
                    "strides", f"{kind}, step {step}, context {context}", definition=definition.corr_dim,
                    auto_error=auto.corr_dim / definition.corr_dim - 1,
                    half_error=half_overlap.corr_dim / definition.corr_dim - 1,
                    strides=[document.stride for document in auto.documents],
                )  # fmt: skip
            ids = training[torch.randint(len(training), (8,))]
            model(ids, labels=ids).loss.backward()
            optimizer.param_groups[0]["lr"] = 4e-3 * min((step + 1) / 100, 1.05 - step / STEPS[-1])
            optimizer.step()
            optimizer.zero_grad()
