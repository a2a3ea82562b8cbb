"""Labels each record and raises alerts, from that record and earlier ones only."""

import math
from collections.abc import Iterable, Mapping, Sequence
from dataclasses import replace
from itertools import accumulate

from geomcallback.detection.curve import Curve, DocumentSet
from geomcallback.detection.engine import AlertEngine
from geomcallback.detection.evidence import AlertRule, Evidence
from geomcallback.detection.stages import StageClassifier
from geomcallback.history.records import Alert, Entry, HealthRecord, ProbeRecord, Stage

_SUDDEN_KINDS = {"collapse", "loss_spike", "non_finite"}


class Detector:
    """Alerts come from all documents together, so that one fault is one alert. Each named set has its own stage.

    Args:
        rules: The alert rules.
        vocab_size: None if unknown.
        set_sizes: The number of documents in each set, by name.
        measures_builtin_text: True if the held-out text may be unrelated to the training data.
    """

    def __init__(
        self,
        rules: Sequence[AlertRule],
        vocab_size: int | None,
        set_sizes: Mapping[str, int] | None = None,
        measures_builtin_text: bool = False,
    ) -> None:
        self.engine = AlertEngine(rules)
        curve = Curve(vocab_size)
        self._evidence = Evidence(vocab_size=vocab_size, measures_builtin_text=measures_builtin_text, curve=curve)
        self._classifier = StageClassifier(curve)
        self._set_classifiers: dict[DocumentSet, StageClassifier] = {}
        sizes = set_sizes or {}
        for (name, size), end in zip(sizes.items(), accumulate(sizes.values()), strict=True):
            if name:
                documents = DocumentSet(name, slice(end - size, end))
                self._set_classifiers[documents] = StageClassifier(Curve(vocab_size, documents))
        self._recovery_step = 0
        self._worst_loss = -math.inf

    @property
    def is_non_finite(self) -> bool:
        """Whether a `non_finite` alert is in force, or the last record's outputs were not finite."""
        return "non_finite" in self.engine.active_kinds or not self._evidence.is_finite

    def replay(self, entries: Iterable[Entry]) -> None:
        """Restore the state that followed these records."""
        for entry in entries:
            if isinstance(entry, HealthRecord):
                self.observe_health(entry)
            elif isinstance(entry, ProbeRecord):
                self.observe_probe(entry)

    def observe_health(self, record: HealthRecord) -> tuple[HealthRecord, list[Alert]]:
        """Return `record` with its alert level, and its alerts."""
        if record.is_finite and math.isfinite(record.held_out_loss):
            self._evidence.checks.append(record)
        alerts = self._run_rules(None, record)
        return replace(record, alert_level=self.engine.level), alerts

    def observe_probe(self, record: ProbeRecord) -> tuple[ProbeRecord, list[Alert]]:
        """Return `record` with its stages, guarded loss and alert level, and its alerts."""
        is_finite = math.isfinite(record.perplexity)
        if is_finite:
            for classifier in (self._classifier, *self._set_classifiers.values()):
                classifier.curve.add(record)
        alerts = self._run_rules(record, None)
        active_kinds = self.engine.active_kinds
        is_disrupted = not is_finite or not _SUDDEN_KINDS.isdisjoint(active_kinds)

        def classify(classifier: StageClassifier) -> Stage:
            stage = classifier.suspend() if is_disrupted else classifier.update()
            return Stage.CAPACITY_BOUNDARY if "capacity_boundary" in active_kinds and not is_disrupted else stage

        set_stages = {
            documents.get_tag("geom", "stage"): float(int(classify(classifier)))
            for documents, classifier in self._set_classifiers.items()
        }
        labelled = replace(
            record,
            stage=classify(self._classifier),
            guarded_loss=self._compute_guarded_loss(record),
            alert_level=self.engine.level,
            measures={**record.measures, **set_stages},
        )
        return labelled, alerts

    def _run_rules(self, probe: ProbeRecord | None, health: HealthRecord | None) -> list[Alert]:
        evidence = self._evidence
        evidence.probe, evidence.health = probe, health
        evidence.settled_step = max(self._classifier.first_stage_end_step, self._recovery_step)
        evidence.has_compressed = self._classifier.has_compressed
        alerts = self.engine.update(evidence)
        if not _SUDDEN_KINDS.isdisjoint(self.engine.active_kinds):
            self._recovery_step = evidence.step + 1
        if evidence.is_finite:
            evidence.last_finite_step = evidence.step
        return alerts

    def _compute_guarded_loss(self, record: ProbeRecord) -> float:
        loss = math.log(record.perplexity)
        # The built-in prose can get worse while a run improves on its own data.
        if self._evidence.measures_builtin_text and math.isfinite(loss + record.training_loss):
            loss = record.training_loss
        if math.isfinite(loss):
            self._worst_loss = max(self._worst_loss, loss)
        if self.engine.level < 2 and math.isfinite(loss):
            return loss
        return self._worst_loss if math.isfinite(self._worst_loss) else math.inf
