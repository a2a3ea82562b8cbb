"""The TensorBoard sink."""

import math
import re
import textwrap
from bisect import bisect_left
from collections.abc import Sequence
from functools import partial

import numpy as np
from tensorboard.compat.proto.event_pb2 import Event
from tensorboard.compat.proto.summary_pb2 import Summary
from tensorboard.plugins.custom_scalar.layout_pb2 import Layout
from tensorboard.plugins.custom_scalar.metadata import CONFIG_SUMMARY_TAG

from geomcallback.geometry.records import Recurrence
from geomcallback.history.records import Alert, HealthRecord, ProbeRecord, Stage
from geomcallback.history.run_history import RunHistory
from geomcallback.sinks import projector
from geomcallback.sinks.background import BackgroundWorker
from geomcallback.sinks.base import SinkContext, Update
from geomcallback.sinks.event_log import EventLog

_BAND_TAGS = ("geom_band/lower", "geom_band/upper")
_ALERTS_TAG, _RECURRENCES_TAG, _SAMPLES_TAG = "geom/alerts", "geom_recurrences/closest", "geom_generation/samples"
_OWN_TAG = re.compile(r"geom(_\w+)?/")
# TensorBoard fits the y axis to the middle 90% of the values, which would hide a stage that has just begun. This tag
# alternates between the first stage and the last. As both edges of the stage's band, it is invisible and sets the axis.
_STAGE_AXIS_TAG = "geom_band/stage_axis"
_STAGE_TITLE = "Stage: 0=undetermined, 1=local, 2=long_range, 3=compression, 4=capacity_boundary"
_LAYOUT = {
    "Geometry": {  # TensorBoard never smooths "Margin" charts, and shows them in reverse order
        "Alert in force: 0=none, 1=warning, 2=critical": ["Margin", ["geom/alert"] * 3],
        _STAGE_TITLE: ["Margin", ["geom/stage", _STAGE_AXIS_TAG, _STAGE_AXIS_TAG]],
        "Correlation dimension, with its standard error": ["Margin", ["geom/corr_dim", *_BAND_TAGS]],
    },
    "Health signals": {
        "Training and held-out loss": ["Multiline", ["^geom_health/(training|held_out)_loss$"]],
        "Largest attention logit": ["Multiline", ["^geom_health/max_attention_logit$"]],
        "Perplexity": ["Margin", ["geom/perplexity"] * 3],  # smoothing would prolong a spike by many probes
    },
}


def escape_markdown(text: str) -> str:
    """Return `text` as an indented block, which TensorBoard's Markdown renderer shows verbatim."""
    lines = text.encode("utf-8", "replace").decode().expandtabs().splitlines()
    return "\n".join("    " + re.sub(r"[\x00-\x1f]", "\ufffd", line) for line in lines)


class TensorBoardSink:
    """Writes scalars and text at once, and pictures in the background. Remote directories get all in the background."""

    def __init__(self, context: SinkContext) -> None:
        from torch.utils.tensorboard import summary  # imports TensorFlow, where that is installed

        self._summary = summary
        self._directory, self._run_history = context.directory, context.run_history
        self._event_log = EventLog(context.directory, context.trainer.event_writer)
        self._worker = BackgroundWorker("write to TensorBoard")
        if context.resumed_step is not None:
            self._reconcile_events(context.run_history, context.resumed_step)
        self._write_layout()

    def write(self, update: Update) -> None:
        """Log `update`."""
        if update.probe:
            self._worker.submit(partial(self._write_pictures, update))
        if self._event_log.is_local:
            self._write_values(update)
        else:
            self._worker.submit(partial(self._write_values, update))

    def close(self) -> None:
        """Wait for the pending pictures."""
        self._worker.join()

    def _write_values(self, update: Update) -> None:
        scalars, probe = update.scalars, update.probe
        if (dimension := scalars.get("geom/corr_dim")) is not None:
            stderr = scalars.get("geom/corr_dim_stderr", 0)
            scalars.setdefault("geom/corr_dim_stderr", math.nan)  # one document has none
            scalars |= {tag: dimension + sign * stderr for tag, sign in zip(_BAND_TAGS, (-1, 1), strict=True)}
        if probe:
            probe_index = bisect_left(self._run_history.history, probe.step, key=lambda record: record.step)
            scalars[_STAGE_AXIS_TAG] = probe_index % 2 * (len(Stage) - 1)
        texts = {
            _ALERTS_TAG: "\n\n".join(textwrap.fill(str(alert), 100) for alert in update.alerts),
            _RECURRENCES_TAG: _format_recurrences(probe.recurrences) if probe else "",
            _SAMPLES_TAG: "\n\n".join(f"{prompt} >>> {text}" for prompt, text in probe.samples) if probe else "",
        }
        if scalars:
            values = [Summary.Value(tag=tag, simple_value=value) for tag, value in scalars.items()]
            self._event_log.append(update.step, values)
        for tag, text in texts.items():
            if text:
                self._event_log.append(update.step, list(self._summary.text(tag, escape_markdown(text)).value))

    def _write_pictures(self, update: Update) -> None:
        for tag, picture in update.pictures.items():
            image = self._summary.image(tag, np.asarray(picture.convert("RGB")), dataformats="HWC")
            self._event_log.append(update.step, list(image.value))
        if update.state_map:
            projector.write_state_map(self._directory, update.step, update.state_map)

    def _write_layout(self) -> None:
        """TensorBoard shows only a run's last Custom Scalars layout, so ours includes the user's categories."""
        (value,) = self._summary.custom_scalars(_LAYOUT).value
        layout = Layout()
        for event in self._event_log.iter_events(CONFIG_SUMMARY_TAG.encode()):
            for stored in event.summary.value:
                if stored.tag == CONFIG_SUMMARY_TAG:
                    layout = Layout.FromString(stored.tensor.string_val[0])
        titles = {category.title for category in layout.category}
        own_categories = Layout.FromString(value.tensor.string_val[0]).category
        if missing_categories := [category for category in own_categories if category.title not in titles]:
            layout.category.extend(missing_categories)
            value.tensor.string_val[0] = layout.SerializeToString()
            self._event_log.append(0, [value])

    def _reconcile_events(self, run_history: RunHistory, resumed_step: int) -> None:
        """Make the directory's events those of `run_history` up to `resumed_step`.

        An earlier attempt may have logged later steps, quoted text that this one must not publish, or been killed
        between writing the history and writing the events.
        """

        def should_remove(event: Event) -> bool:
            tags = [value.tag for value in event.summary.value]
            quotes_text = any(tag.startswith((_RECURRENCES_TAG, _SAMPLES_TAG)) for tag in tags)
            is_stale = event.step > resumed_step or (quotes_text and not run_history.stores_text)
            return is_stale and any(map(_OWN_TAG.match, tags))

        self._event_log.remove_events(b"geom", should_remove)
        projector.clean_state_maps(self._directory, lambda step: step > resumed_step, run_history.stores_text)
        # Every probe logs geom/stage, and every health check geom/alert.
        logged = {
            (event.step, value.tag)
            for event in self._event_log.iter_events(b"geom/")
            for value in event.summary.value
            if value.tag in ("geom/stage", "geom/alert")
        }
        last_logged_step = max((step for step, _ in logged), default=-1)
        for entry in run_history.entries:
            if not last_logged_step <= entry.step <= resumed_step:
                continue
            if isinstance(entry, ProbeRecord) and (entry.step, "geom/stage") not in logged:
                self._write_values(Update(step=entry.step, probe=run_history.redact(entry)))
            elif isinstance(entry, HealthRecord) and entry.step > last_logged_step:
                self._write_values(Update(step=entry.step, health=entry))
            elif isinstance(entry, Alert) and entry.step > last_logged_step:
                self._write_values(Update(step=entry.step, alerts=(entry,)))


def _format_recurrences(pairs: Sequence[Recurrence]) -> str:
    lines = []
    for pair in pairs:
        lines.append(f"distance {pair.distance:.4g}")
        lines += [f"  at {side.position}: {side.before!r} | {side.after!r}" for side in (pair.first, pair.second)]
    return "\n".join(lines)
