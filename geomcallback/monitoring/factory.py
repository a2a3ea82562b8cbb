"""Builds a ready `Monitor`. Every mistake in the options, the texts or the log directory raises here."""

from collections.abc import Callable, Mapping
from dataclasses import replace

from geomcallback.config import MonitorConfig
from geomcallback.data.sources import resolve_text_paths
from geomcallback.data.tokenizer import Tokenizer
from geomcallback.detection.detector import Detector
from geomcallback.detection.rules import build_rules
from geomcallback.detection.triggers import StepWatcher
from geomcallback.distributed import is_rank_zero
from geomcallback.history.files import validate_writable
from geomcallback.history.records import MeasurementProtocol
from geomcallback.history.state import SavedState
from geomcallback.models.language_model import LanguageModel, ModelInfo
from geomcallback.models.state_isolation import isolate_rng_state
from geomcallback.monitoring.context import TrainerContext
from geomcallback.monitoring.curve_setup import CurveSetup, read_reference_protocol, set_up_curve
from geomcallback.monitoring.measurer import Measurer
from geomcallback.monitoring.monitor import Monitor
from geomcallback.monitoring.reporter import Reporter
from geomcallback.monitoring.scheduler import Scheduler
from geomcallback.monitoring.signals import StepSignalReader
from geomcallback.planning.cost import CostModel
from geomcallback.planning.planner import Planner
from geomcallback.planning.protocols import RunShape
from geomcallback.probe.health import HealthChecker
from geomcallback.probe.probe import Probe
from geomcallback.probe.stride import get_widest_stride
from geomcallback.sinks.base import SinkContext
from geomcallback.sinks.registry import validate_tracker_names

_MAX_HEALTH_ROW_LENGTH = 512
_UNKNOWN_HIDDEN_SIZE = 4096  # the width of the sketch, for a model without a head module


def validate_config(config: MonitorConfig) -> MonitorConfig:
    """Check the options that name files, rules and sinks. Returns `config` with its paths resolved."""
    build_rules(config.alerts)
    validate_tracker_names(config.tracker_names)
    read_reference_protocol(config.protocol)
    return replace(config, texts=resolve_text_paths(config.texts))


def build_monitor(
    model: LanguageModel,
    config: MonitorConfig,
    context: TrainerContext,
    state: Mapping[str, object] | None = None,
    step: int | None = None,
    restore_curve: Callable[[CurveSetup], CurveSetup] | None = None,
) -> Monitor:
    """Return a monitor for `model`, to which it keeps no reference. Every rank must call this.

    Args:
        model: The inspected model.
        config: The user's options.
        context: What the trainer knows.
        state: The result of `Monitor.state_dict` in the checkpoint that the run resumes from.
        step: The number of optimizer steps so far. Default: that of `state`.
        restore_curve: Outside training, replaces the new curve with one that was stored earlier.

    Raises:
        TextError: There is no usable text.
        OSError: The log directory is not writable.
        ValueError: The options contradict each other or the model, or `state` has a newer format.
    """
    distributed, saved = model.distributed, SavedState.from_dict(state) if state else None
    with isolate_rng_state(model.device):  # loading a tokenizer imports code that draws random numbers
        own_tokenizer = getattr(model.root, "tokenizer", None)
        tokenizer = Tokenizer.from_candidates(config.tokenizer, context.tokenizer, own_tokenizer)
        context = replace(context, run=_merge_run_shapes(distributed.gather(lambda: context.run)))
        setup = distributed.broadcast_from_rank_zero(
            lambda: set_up_curve(config, context, model.info, tokenizer, saved)
        )
    setup = restore_curve(setup) if restore_curve else setup
    run_history, documents, run = setup.run_history, setup.documents, context.run
    protocol = run_history.header.protocol
    probe = Probe(documents.sets, tokenizer, protocol.context, config)
    probe.validate(model)
    distributed.gather(lambda: validate_writable(context.directory) if is_rank_zero() else None)

    # A resume keeps the stored length, since the held-out loss depends on it.
    row_length = min(
        filter(None, (_MAX_HEALTH_ROW_LENGTH, run.sequence_length or protocol.context, model.info.max_length))
    )
    row_length = saved.health_row_length if saved and saved.health_row_length else max(row_length, 4)
    health_checker = HealthChecker(documents.documents, documents.bos, row_length)
    planner = Planner(
        run=run,
        costs=_build_cost_model(model.info, protocol, config),
        health_tokens=health_checker.forward_tokens if config.health_checks else 0,
        max_overhead=config.max_overhead,
        probe_interval=None if config.every == "auto" else int(config.every),
        may_skip_documents=protocol.name == "standard",
    )
    set_sizes = {name: len(part) for name, part in documents.sets.items()}
    detector = Detector(
        build_rules(config.alerts), run_history.header.vocabulary, set_sizes, documents.source == "builtin"
    )
    detector.replay(run_history.entries)

    reporter = None
    if is_rank_zero():
        curve_suffix = f"_curve{len(setup.earlier_curves) + 1}" if setup.earlier_curves else ""
        sink_context = SinkContext(
            directory=context.directory,
            run_history=run_history,
            report_to=config.tracker_names,
            trainer=replace(context.logging, key_prefix=context.logging.key_prefix + curve_suffix),
        )
        reporter = Reporter(
            config, sink_context, saved.directory if saved else None, None if restore_curve else planner
        )
    if step is None:
        step = (saved and saved.step) or run_history.last_step or 0
    tokens_seen = saved.tokens_seen if saved else None
    if tokens_seen is None and run.tokens_per_step:
        tokens_seen = step * run.tokens_per_step
    return Monitor(
        config=config,
        context=context,
        run_history=run_history,
        device=model.device,
        measurer=Measurer(
            probe=probe, health_checker=health_checker, context=context, may_quote_text=run_history.stores_text
        ),
        scheduler=Scheduler(planner, run_history, distributed),
        detector=detector,
        signal_reader=StepSignalReader(distributed, model.device, tokens_seen),
        step_watcher=StepWatcher.from_state_dict(saved.signals if saved else None),
        reporter=reporter,
        checkpoints=dict(saved.checkpoints) if saved else {},
        earlier_curves=setup.earlier_curves,
        health_row_length=row_length,
        last_step=step,
    )


def _merge_run_shapes(shapes: list[RunShape]) -> RunShape:
    """Batches differ between ranks, and all must plan alike."""
    longest = max((shape.sequence_length for shape in shapes if shape.sequence_length), default=None)
    return replace(shapes[0], sequence_length=longest)


def _build_cost_model(model: ModelInfo, protocol: MeasurementProtocol, config: MonitorConfig) -> CostModel:
    widest_stride = (
        get_widest_stride(protocol.context, max(protocol.lengths)) if config.stride == "auto" else config.stride
    )
    return CostModel(
        backbone_flops=2.0 * max(model.backbone_parameter_count, 1),
        head_flops=2.0 * model.hidden_size * model.vocab_size,
        hidden_size=model.hidden_size or min(model.vocab_size, _UNKNOWN_HIDDEN_SIZE),
        training_pass_count=3 if model.is_mostly_trainable else 2,
        document_lengths=protocol.lengths,
        context_length=protocol.context,
        widest_stride=int(widest_stride),
    )
