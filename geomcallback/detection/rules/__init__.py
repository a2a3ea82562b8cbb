"""One alert rule a module. `docs/evidence.md` says how the thresholds were chosen, and how the rules do."""

from collections.abc import Mapping
from numbers import Real
from pkgutil import resolve_name

from geomcallback.detection.evidence import AlertRule

# "MODULE:CLASS" of every rule. A rule must come after the rules of its `causes`.
RULES = [
    "geomcallback.detection.rules.non_finite:NonFiniteRule",
    "geomcallback.detection.rules.causality_leak:CausalityLeakRule",
    "geomcallback.detection.rules.attention_logit_growth:AttentionLogitGrowthRule",
    "geomcallback.detection.rules.logit_drift:LogitDriftRule",
    "geomcallback.detection.rules.overfitting:OverfittingRule",
    "geomcallback.detection.rules.loss_spike:LossSpikeRule",
    "geomcallback.detection.rules.regression:RegressionRule",
    "geomcallback.detection.rules.collapse:CollapseRule",
    "geomcallback.detection.rules.degeneration:DegenerationRule",
    "geomcallback.detection.rules.capacity_boundary:CapacityBoundaryRule",
]


def build_rules(settings: Mapping[str, float | bool] | None) -> list[AlertRule]:
    """Return the rules under the `alerts` option, which maps a kind to a threshold, or to False to disable it.

    Raises:
        ValueError: A kind is unknown, or a threshold is not a positive number.
    """
    rule_classes = {rule_class.kind: rule_class for rule_class in map(resolve_name, RULES)}
    if not (settings is None or isinstance(settings, Mapping)):
        raise ValueError(f"alerts must map a kind of alert to a threshold or to False, got {settings!r}")
    for kind, value in (settings or {}).items():
        if kind not in rule_classes:
            raise ValueError(f"alerts must have keys among {sorted(rule_classes)}, got {kind!r}")
        if not (isinstance(value, bool) or (isinstance(value, Real) and value > 0)):
            raise ValueError(f"alerts[{kind!r}] must be a positive threshold or False, got {value!r}")
    values = {kind: (settings or {}).get(kind, True) for kind in rule_classes}
    return [
        rule_classes[kind]() if value is True else rule_classes[kind](threshold=value)
        for kind, value in values.items()
        if value is not False
    ]
