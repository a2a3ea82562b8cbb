"""The paper's stress test: continue a list of random names, and measure the dimension of the result."""

from collections.abc import Sequence
from dataclasses import dataclass, field

import numpy as np
from torch import nn

from geomcallback.config import ForwardFunction, ProbeConfig, validate_integer
from geomcallback.data.documents import Document
from geomcallback.errors import TextError
from geomcallback.geometry.degeneration import SegmentStatistics
from geomcallback.probe.generation import continue_prompts
from geomcallback.probe.probe import ProbeRequest
from geomcallback.probe.session import MeasurementSession

NAMES = """
    Abigail Adam Adrian Agnes Alan Albert Alice Amelia Andrew Angela Arthur Audrey Barbara Beatrice Benjamin
    Bernard Bridget Bruce Caleb Carol Catherine Cecil Chloe Clara Colin Connor Daisy Daniel Deborah Dennis Diana
    Donald Doris Dylan Edith Edward Eleanor Eric Esther Ethan Eugene Evelyn Felix Fiona Florence Frederick
    Gabriel Gavin Gloria Gordon Graham Hannah Harold Harriet Hazel Helen Howard Hugh Irene Isaac Isabel Ivy Jack
    Janet Jasper Joan Jonathan Judith Julia Keith Kenneth Kevin Laura Leonard Lewis Lily Louise Luke Lydia Mabel
    Malcolm Margaret Martin Matthew Megan Miriam Molly Nancy Naomi Nathan Nicholas Nora Norman Olive Oliver Oscar
    Pamela Patrick Peter Philip Phoebe Rachel Ralph Rebecca Robert Roger Rose Rupert Ruth Samuel Sandra Simon
    Stanley Stella Susan Sylvia Teresa Theodore Thomas Timothy Valerie Vera Victor Vincent Violet Walter Wendy Zoe
""".split()  # noqa: SIM905


@dataclass(frozen=True)
class StressPoint:
    """The result for one prompt length."""

    prompt_tokens: int
    corr_dim: float  # of the prompt and its continuation together
    geometry: SegmentStatistics
    continuation: str = field(repr=False)


def stress_test(
    model: nn.Module,
    tokenizer: object = None,
    *,
    prompt_tokens: Sequence[int] | None = None,
    tokens: int = 1024,
    temperature: float = 0.7,
    seed: int = 0,
    forward: ForwardFunction | str | None = None,
) -> list[StressPoint]:
    """Let the model continue a list of random names, and measure prompt and continuation in one window.

    Args:
        model: A causal language model.
        tokenizer: An object or a name. Defaults to the model's own.
        prompt_tokens: The prompt lengths. Defaults to an eighth, a quarter, half, three quarters and all of `tokens`.
        tokens: The length of prompt and continuation together, capped at the model's maximum length.
        temperature: The sampling temperature; 0 is greedy.
        seed: Selects the list of names.
        forward: As in `measure`.

    Returns:
        A point for each prompt length.

    Raises:
        TextError: If there is no tokenizer.
        UnsupportedModelError: If the model cannot be measured.
        ValueError: If an option is out of range.
    """
    config = ProbeConfig(tokens=tokens, context=tokens + 1, temperature=temperature)
    session = MeasurementSession(model, tokenizer, forward)
    if session.tokenizer is None:
        raise TextError("the stress test needs a tokenizer: pass tokenizer=...")
    context_length = session.get_context_length(config)
    tokens = min(tokens, context_length - (session.tokenizer.bos is not None))
    lengths = prompt_tokens or [tokens * eighths // 8 for eighths in (1, 2, 4, 6, 8)]
    for length in lengths:
        validate_integer("each of prompt_tokens", length, 1, tokens)
    names = session.tokenizer.encode(", ".join(np.random.RandomState(seed).choice(NAMES, tokens)))
    session.model.validate_token_ids(int(names.min()), int(names.max()))
    documents = []
    with session.model.isolate_state():
        for length in lengths:
            continuations, _ = continue_prompts(
                session.model, names[None, :length], tokens - length, context_length, temperature, session.tokenizer
            )
            documents.append(Document(np.append(names[:length], continuations[0]), "names"))
    results = session.run_probe({"": documents}, config, ProbeRequest()).documents
    return [
        StressPoint(length, result.corr_dim, result.degeneration, session.tokenizer.decode(document.ids[length:]))
        for length, result, document in zip(lengths, results, documents, strict=True)
    ]
