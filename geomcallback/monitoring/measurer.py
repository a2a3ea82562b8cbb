"""Runs probes and health checks, and converts their results and errors to records."""

import math
import time
from dataclasses import dataclass, replace

import torch

from geomcallback.errors import NonFiniteError, RankLostError, format_error
from geomcallback.geometry.recurrences import StateMap
from geomcallback.history.records import Failure, HealthRecord, ProbeRecord
from geomcallback.metrics import compute_scalars
from geomcallback.models.language_model import LanguageModel
from geomcallback.monitoring.context import TrainerContext
from geomcallback.probe.health import HealthChecker
from geomcallback.probe.probe import Probe, ProbeRequest
from geomcallback.probe.results import DocumentResult, Measurement

_STORED_RECURRENCE_COUNT = 4


@dataclass(frozen=True, kw_only=True)
class PendingMeasurement:
    """The results of one step, before detection and logging.

    Attributes:
        mapped_document: The first document, in the probes that draw it.
        health_error: Why `health` holds no values.
    """

    step: int
    probe: ProbeRecord | None = None
    failure: Failure | None = None
    health: HealthRecord | None = None
    health_error: str | None = None
    mapped_document: DocumentResult | None = None
    state_map: StateMap | None = None


@dataclass(frozen=True, kw_only=True)
class Measurer:
    """Only `RankLostError` escapes its methods. Without `may_quote_text`, no result holds text or tokens."""

    probe: Probe
    health_checker: HealthChecker
    context: TrainerContext
    may_quote_text: bool

    def measure(
        self, model: LanguageModel, step: int, request: ProbeRequest | None, health: HealthRecord | None
    ) -> PendingMeasurement:
        """Run a probe if `request` is given. If `health` is given, run a check and fill in that record."""
        pending = PendingMeasurement(step=step)
        if health:
            pending = self._check_health(model, pending, health)
        return self._run_probe(model, pending, request) if request else pending

    def _check_health(
        self, model: LanguageModel, pending: PendingMeasurement, record: HealthRecord
    ) -> PendingMeasurement:
        start_time = time.perf_counter()
        try:
            result = self.health_checker.run(model)
        except RankLostError:
            raise
        except Exception as error:
            return replace(pending, health=record, health_error=format_error(error))
        # Unused vocabulary entries can lower the mean without harm, so the top logit must be large as well.
        magnitude = min(abs(result.mean_logit), abs(result.top_logit))
        spacing = _compute_spacing(magnitude, self.context.get_training_dtype())
        record = replace(
            record,
            held_out_loss=result.held_out_loss,
            predictive_entropy=result.predictive_entropy,
            max_attention_logit=result.max_attention_logit,
            attention_layer=result.attention_layer,
            attention_entropy=result.attention_entropy,
            mean_logit=result.mean_logit,
            logit_spacing=spacing,
            causality_leak=result.causality_leak,
            is_finite=not math.isnan(result.held_out_loss),
            forward_tokens=result.forward_tokens,
            seconds=time.perf_counter() - start_time,
        )
        return replace(pending, health=record)

    def _run_probe(
        self, model: LanguageModel, pending: PendingMeasurement, request: ProbeRequest
    ) -> PendingMeasurement:
        start_time = time.perf_counter()
        try:
            with self.context.use_evaluation_weights():
                measurement = self.probe.run(model, request)
            record = self._build_record(pending.step, measurement)
        except RankLostError:
            raise
        except NonFiniteError as error:
            record = ProbeRecord(step=pending.step, problem=format_error(error))
        except Exception as error:
            return replace(pending, failure=Failure(step=pending.step, message=format_error(error)))
        else:
            document = measurement.documents[0]
            if state_map := document.state_map:
                state_map = state_map if self.may_quote_text else replace(state_map, labels=())
                pending = replace(pending, mapped_document=document, state_map=state_map)
        return replace(pending, probe=replace(record, seconds=time.perf_counter() - start_time))

    def _build_record(self, step: int, measurement: Measurement) -> ProbeRecord:
        measures, documents = compute_scalars(measurement), measurement.documents
        samples = measurement.generation.samples if measurement.generation and self.may_quote_text else ()
        return ProbeRecord(
            step=step,
            corr_dim=measures.get("geom/corr_dim", math.nan),
            corr_dim_stderr=measures.get("geom/corr_dim_stderr", math.nan),
            perplexity=measurement.perplexity,
            repetition_accuracy=measures.get("geom/repetition_accuracy", math.nan),
            document_dimensions=tuple(document.corr_dim for document in documents),
            document_losses=tuple(document.loss for document in documents),
            measured_documents=tuple(index for index, document in enumerate(documents) if not document.skipped),
            strides=tuple(document.stride for document in documents),
            measures=measures,
            integral=measurement.integral,
            recurrences=measurement.recurrences[:_STORED_RECURRENCE_COUNT] if self.may_quote_text else (),
            samples=tuple((sample.prompt, sample.text) for sample in samples),
            problem=next(
                (f"{document.source}: {document.problem}" for document in documents if document.problem), None
            ),
        )


def _compute_spacing(value: float, dtype: torch.dtype) -> float:
    """The gap between the neighbouring numbers of `dtype` at `value`."""
    return math.ldexp(torch.finfo(dtype).eps, math.frexp(value)[1] - 1) if math.isfinite(value) else math.nan
