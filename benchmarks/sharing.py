"""The default stride against a much narrower one, for pretrained models on speeches that were not used for tuning.

python -m benchmarks.sharing [MODEL ...]

The reference values take hours, so stored ones are reused. Delete results/sharing.json to compute them again.
"""

import statistics
import sys

from benchmarks.common import load_results, record
from geomcallback import measure
from tests.models import load_pretrained, load_speech

MODELS = ["EleutherAI/pythia-14m", "EleutherAI/pythia-70m", "openai-community/gpt2"]
SPEECHES = [
    "1834-Jackson-1", "1864-Lincoln-1", "1931-Hoover-1", "1999-Clinton-1",
    "1846-Polk-1", "1888-Cleveland-1", "1963-Kennedy-1", "2008-Bush-1",
    "1824-Monroe-1", "1872-Grant-1", "1925-Coolidge-1", "1988-Reagan-1",
    "1851-Fillmore-1", "1899-McKinley-1", "1967-Johnson-1", "2015-Obama-1",
]  # fmt: skip
FINE_STRIDE = 16  # the definition would take gpt2 ten hours

if __name__ == "__main__":
    texts = [load_speech(name) for name in SPEECHES]
    for name in sys.argv[1:] or MODELS:
        model, tokenizer = load_pretrained(name)
        fine = load_results("sharing").get(name, {}).get("fine") or [
            round(document.corr_dim, 3) for document in measure(model, texts, tokenizer, stride=FINE_STRIDE).documents
        ]
        together = measure(model, texts, tokenizer)
        alone = [measure(model, [text], tokenizer).documents[0] for text in texts]
        values = {"fine": fine}
        for mode, documents in (("together", together.documents), ("alone", alone)):
            pairs = zip(documents, fine, strict=True)
            values[f"errors_{mode}"] = [round(automatic.corr_dim / reference - 1, 3) for automatic, reference in pairs]
            values[f"strides_{mode}"] = [document.stride for document in documents]
        record("sharing", name, error_of_mean=together.corr_dim / statistics.mean(fine) - 1, **values)
