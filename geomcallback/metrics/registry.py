"""Every metric. To add one, put its `MetricSpec` in a module of this package and list it here."""

from pkgutil import resolve_name

from geomcallback.metrics.spec import MetricSpec

METRIC_SPECS: list[MetricSpec] = [
    *resolve_name("geomcallback.metrics.probe_specs:PROBE_SPECS"),
    *resolve_name("geomcallback.metrics.monitor_specs:MONITOR_SPECS"),
]


def split_tag(tag: str) -> tuple[str, str, str]:
    """Return the group, the set name and the metric name of `tag`. The set name may be empty or hold slashes."""
    group, _, rest = tag.partition("/")
    set_name, _, name = rest.rpartition("/")
    return group, set_name, name


def find_spec(tag: str) -> MetricSpec | None:
    """Return the spec of `tag`, which may be a named set's, or None if no metric has that tag."""
    group, set_name, name = split_tag(tag)
    specs = (spec for spec in METRIC_SPECS if spec.is_per_set or not set_name)
    return next((spec for spec in specs if (spec.group, spec.name) == (group, name)), None)
