"""Any causal language model behind one immutable interface."""

from collections.abc import Iterator
from contextlib import AbstractContextManager, contextmanager, nullcontext
from dataclasses import dataclass
from functools import partial

import torch
from torch import Tensor, nn

from geomcallback.config import ForwardFunction
from geomcallback.distributed import DistributedContext
from geomcallback.errors import RankLostError, TextError, UnsupportedModelError, format_error
from geomcallback.models import declarations, discovery, parallelism
from geomcallback.models.adapter import find_cache_argument, iter_forward_candidates, resolve_forward
from geomcallback.models.forward_call import ForwardCall, Observer
from geomcallback.models.logits import compute_position_distances
from geomcallback.models.position_pruning import PruningPlan
from geomcallback.models.precision import get_activation_dtype
from geomcallback.models.state_isolation import isolate_model_state

_TRIAL_LENGTH = 12
_PLACEHOLDER_LENGTH = 8


@dataclass(frozen=True, kw_only=True)
class ModelInfo:
    """What `inspect_model` found."""

    vocab_size: int  # columns of the logits
    input_vocab_size: int  # valid token ids are below this
    hidden_size: int  # of the head's input; 0 if there is no head module
    max_length: int | None
    pad_token_id: int | None  # from the model's config
    backbone_parameter_count: int  # over all shards, without embedding tables and head
    is_mostly_trainable: bool
    is_head_separable: bool  # whether, at inspection, the logits were a function of the head's input alone
    is_deterministic: bool  # whether two identical calls give the same logits
    requires_16_bit_activations: bool


@dataclass(frozen=True, kw_only=True)
class LanguageModel:
    """Made by `inspect_model`. Run it inside `isolate_state()`, and if it is sharded, on every process together."""

    info: ModelInfo
    distributed: DistributedContext
    is_sharded: bool
    call: ForwardCall
    pruning_plans: tuple[PruningPlan, ...]  # unverified
    placeholder_ids: Tensor  # the input of a pass that is run only for its head
    cache_argument: str | None

    @property
    def root(self) -> nn.Module:
        """The user's module, without compile and DDP wrappers."""
        return self.call.root

    @property
    def device(self) -> torch.device:
        """The device of the token ids, and of every tensor that the methods return."""
        return self.call.device

    def isolate_state(self) -> AbstractContextManager[None]:
        """Return a context in which the model is in evaluation mode, and after which its state is restored."""
        return isolate_model_state(self.root, self.device)

    def validate_token_ids(self, min_id: int, max_id: int) -> None:
        """Raise TextError for ids out of range, which on a GPU would end the training run with a device assert."""
        vocab_size = self.info.input_vocab_size
        if min_id < 0 or max_id >= vocab_size:
            raise TextError(
                f"token ids must be from 0 to {vocab_size - 1}, the model's vocabulary, but the texts hold "
                f"{'a negative' if min_id < 0 else 'a larger'} one. Check that the tokenizer is the model's own"
            )

    def compute_logits(
        self, ids: Tensor, matmul_dtype: torch.dtype = torch.float32, observer: Observer | None = None
    ) -> Tensor:
        """Return [batch, length, vocabulary] logits. Prompt tuning's extra positions come first, and are dropped.

        `observer` is entered around the forward pass, where a `TorchFunctionMode` sees the model's own calls.
        """
        with self._convert_sharded_errors():
            return self.call.gather_logits(self.call.run(ids, matmul_dtype, observer))[:, -ids.shape[1] :]

    def compute_hidden_states(
        self,
        ids: Tensor,
        output_count: int,
        matmul_dtype: torch.dtype = torch.float32,
        pruning: PruningPlan | None = None,
        observer: Observer | None = None,
    ) -> Tensor:
        """Return the head's [batch, output_count, hidden] input at the last positions. Needs a separable head."""
        captured = []

        def capture(hidden: Tensor) -> Tensor:
            captured.append(hidden[:, -output_count:].to(self.device, get_activation_dtype(matmul_dtype)))
            return hidden[:1, -1:]  # the head itself runs on one position

        with (
            self._convert_sharded_errors(),
            self.call.replace_head_input(capture),
            pruning.apply(ids.shape[1], output_count) if pruning else nullcontext(),
        ):
            self.call.run(ids, matmul_dtype, observer)
        return captured[0]

    def compute_logits_from_hidden(self, hidden: Tensor) -> Tensor:
        """Return [rows, vocabulary] logits from [rows, hidden] states, through the model's head and what follows it."""
        with self._convert_sharded_errors():
            return self.call.replay_head(hidden, self.placeholder_ids)

    def compute_next_logits(self, ids: Tensor, cache: object, keep_cache: bool) -> tuple[Tensor, object]:
        """Return the logits after each row, and with `keep_cache` any key-value cache for the next call."""
        name, options = self.cache_argument, {}
        if name and (keep_cache or cache is not None):
            options = {"use_cache": True, name: cache}
        with (
            self._convert_sharded_errors(),
            self.call.replace_head_input(lambda x: x[:, -1:]) if self.info.is_head_separable else nullcontext(),
        ):
            output = self.call.run(ids if cache is None else ids[:, -1:], torch.float32, None, **options)
        return self.call.gather_logits(output)[:, -1], getattr(output, name, None) if name and keep_cache else None

    @contextmanager
    def _convert_sharded_errors(self) -> Iterator[None]:
        try:
            yield
        except Exception as error:
            if not self.is_sharded:
                raise
            raise RankLostError(
                f"a probe failed inside a sharded forward pass on rank {self.distributed.rank}, "
                f"where training cannot go on: {format_error(error)}"
            ) from error


def inspect_model(
    module: nn.Module, distributed: DistributedContext, forward: ForwardFunction | str | None = None
) -> LanguageModel:
    """Find how to run `module`, and verify that it can be measured. Its state is unchanged.

    Args:
        module: A causal language model, possibly wrapped, compiled or sharded.
        distributed: The processes that share each probe. All of them must make this call.
        forward: A function `(model, input_ids) -> logits`, or its name as "MODULE:FUNCTION". By default, calls are
            derived from the signature of `module.forward`.

    Returns:
        The model. Use its `distributed` from then on, which has the device and the tensor-parallel groups.

    Raises:
        UnsupportedModelError: If the model or its parallelism cannot be measured.
        ValueError: If `forward` names no function.
    """
    root = parallelism.unwrap_model(module)
    device = parallelism.get_input_device(root)
    distributed = distributed.with_device(device)
    _validate_module(root, distributed)
    is_sharded = distributed.world_size > 1 and parallelism.is_sharded(root)
    candidates = iter_forward_candidates(root) if forward is None else [partial(resolve_forward(forward), root)]
    tables = [table for table in root.modules() if isinstance(table, nn.Embedding)]
    declared_size = getattr(declarations.find_declared_module(root, "get_input_embeddings"), "num_embeddings", None)
    table_size = declared_size or (tables[0].num_embeddings if tables else 2)
    max_length = declarations.find_max_length(root)
    trial = discovery.build_trial_batch(min(_TRIAL_LENGTH, max_length or _TRIAL_LENGTH), table_size)
    placeholder_ids = trial[:1, :_PLACEHOLDER_LENGTH].to(device)

    def check_head() -> bool:
        try:
            return found.call.head is not None and discovery.is_head_separable(found, trial, placeholder_ids)
        except (RuntimeError, ValueError, IndexError):
            if is_sharded:  # the pass has ended halfway, with weights gathered
                raise
            return False

    parallelism.initialize_fsdp1(root)
    with isolate_model_state(root, device):
        found = distributed.run_synchronized(lambda: discovery.discover_call(root, device, candidates, trial))
        vocab_size, mesh = found.logits.shape[2], found.call.tensor_parallel_mesh
        if vocab_size < table_size / 2:
            raise UnsupportedModelError(
                f"the model takes {table_size} different tokens but has {vocab_size} outputs: it has no "
                f"language-model head, or is one stage of a pipeline. {discovery.FORWARD_ADVICE}"
            )
        distributed = distributed.with_group_leader(distributed.rank if mesh is None else int(mesh.mesh.min()))
        if is_sharded and found.is_deterministic:
            distributed.gather(lambda: _validate_worker_independence(found, trial, distributed))
        is_head_separable = all(distributed.gather(check_head))
    trainable = [weight.requires_grad for weight in root.parameters()]
    info = ModelInfo(
        vocab_size=vocab_size,
        input_vocab_size=min(vocab_size, declared_size or vocab_size),
        hidden_size=found.hidden_size,
        max_length=max_length and max_length - (found.logits.shape[1] - trial.shape[1]),
        pad_token_id=declarations.find_config_integer(root, "pad_token_id"),
        backbone_parameter_count=_count_backbone_parameters(found, tables),
        is_mostly_trainable=2 * sum(trainable) > len(trainable),
        is_head_separable=is_head_separable,
        is_deterministic=found.is_deterministic,
        requires_16_bit_activations=found.call.policy.rounds_activations,
    )
    return LanguageModel(
        info=info,
        distributed=distributed,
        is_sharded=is_sharded,
        call=found.call,
        pruning_plans=() if is_sharded else found.pruning_plans,
        placeholder_ids=placeholder_ids,
        cache_argument=find_cache_argument(root) if forward is None else None,
    )


def _validate_module(root: nn.Module, distributed: DistributedContext) -> None:
    parallelism.validate_parallelism(root, distributed)
    if getattr(next(declarations.iter_configs(root), None), "is_encoder_decoder", False):
        raise UnsupportedModelError("this is an encoder-decoder model; only causal language models are measured")
    if name := next((name for name, weight in root.named_parameters() if nn.parameter.is_lazy(weight)), None):
        raise UnsupportedModelError(
            f"the parameter {name} is uninitialized, and a probe would initialize it with other random numbers than "
            "training does. Run one forward pass before training"
        )


def _validate_worker_independence(found: discovery.Discovery, trial: Tensor, distributed: DistributedContext) -> None:
    """Change the input of every worker but the last. Under context parallelism, the last one's logits change."""
    is_last = distributed.worker_index == distributed.worker_count - 1
    logits = found.call.gather_logits(found.call.run(trial if is_last else trial.flip(1)))
    if is_last and discovery.exceeds_row_mixing_limit(found, compute_position_distances(logits, found.logits)):
        raise UnsupportedModelError(
            "one process's logits depend on the other processes' inputs, and context parallelism is not supported. "
            + parallelism.WATCH_ADVICE
        )


def _count_backbone_parameters(found: discovery.Discovery, tables: list[nn.Embedding]) -> int:
    sizes = {id(table.weight): table.num_embeddings * table.embedding_dim for table in tables}
    sizes.setdefault(id(getattr(found.call.head, "weight", None)), found.hidden_size * found.logits.shape[2])
    return max(1, parallelism.count_parameters(found.call.root) - sum(sizes.values()))
