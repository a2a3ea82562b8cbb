"""A model and its tokenizer, ready to be measured outside a training run."""

from collections.abc import Mapping, Sequence

from torch import nn

from geomcallback.config import ForwardFunction, ProbeConfig, get_named_sets
from geomcallback.data.documents import Document, DocumentReader
from geomcallback.data.tokenizer import Tokenizer
from geomcallback.distributed import DistributedContext
from geomcallback.models.language_model import inspect_model
from geomcallback.models.parallelism import is_sharded, unwrap_model
from geomcallback.models.state_isolation import isolate_rng_state
from geomcallback.probe.probe import Probe, ProbeRequest
from geomcallback.probe.results import Measurement


class MeasurementSession:
    """The tokenizer defaults to `module.tokenizer`, and then to the one saved with a Transformers model."""

    def __init__(self, module: nn.Module, tokenizer: object, forward: ForwardFunction | str | None = None) -> None:
        # Only a sharded model needs the other processes. Any other may be measured on one rank alone.
        needs_group = is_sharded(unwrap_model(module))
        distributed = DistributedContext.from_default_group() if needs_group else DistributedContext()
        self.model = inspect_model(module, distributed, forward)
        names = (getattr(child, "name_or_path", None) for child in self.model.root.modules())
        with isolate_rng_state(self.model.device):  # loading a tokenizer imports code that draws random numbers
            self.tokenizer = Tokenizer.from_candidates(tokenizer, getattr(module, "tokenizer", None))
            if self.tokenizer is None and (name := next(filter(None, names), None)):
                self.tokenizer = Tokenizer.load_if_saved(name)

    def read_sets(self, texts: object, config: ProbeConfig) -> dict[str, list[Document]]:
        """Return the documents of `texts`, by set name."""
        if config.tokens is None:
            raise ValueError("tokens must be an integer, got None")
        reader = DocumentReader(
            self.tokenizer,
            config.tokens,
            documents=config.documents,
            field=config.field,
            encoding=config.encoding,
            pad=self.model.info.pad_token_id,
            token_dtype=config.token_dtype,
        )
        with isolate_rng_state(self.model.device):
            return {name: list(reader.read(source)) for name, source in get_named_sets(texts).items()}

    def get_context_length(self, config: ProbeConfig) -> int:
        """Return `config.context`, capped at the model's maximum length."""
        if config.context is None:
            raise ValueError("context must be an integer, got None")
        return min(config.context, self.model.info.max_length or config.context)

    def run_probe(
        self, sets: Mapping[str, Sequence[Document]], config: ProbeConfig, request: ProbeRequest
    ) -> Measurement:
        return Probe(sets, self.tokenizer, self.get_context_length(config), config).run(self.model, request)
