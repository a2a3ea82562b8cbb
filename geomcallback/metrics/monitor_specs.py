"""Descriptions of the values that the monitor computes from its own state, step signals and health checks."""

from geomcallback.metrics.spec import MetricSpec

_HEALTH = {
    "max_attention_logit": (
        "Largest attention logit in any layer.",
        "Levels off. Sustained growth precedes divergence.",
    ),
    "attention_entropy": ("Entropy of the attention weights.", "Falls early, then levels off."),
    "mean_logit": ("Mean of the output logits in the health check.", "Stays small beside what the dtype resolves."),
    "held_out_loss": ("Loss on the health check's held-out sequences.", "Falls with the training loss."),
    "predictive_entropy": ("Entropy of the next-token distribution.", "Falls with the held-out loss."),
    "causality_leak": ("Effect of a later token on earlier predictions.", "0, up to rounding."),
    "training_loss": ("Training loss that the trainer reported.", "Falls, with no lasting spike."),
    "grad_norm": ("Gradient norm that the trainer reported.", "Finite, with no sustained growth."),
}

MONITOR_SPECS = (
    MetricSpec(
        name="stage",
        meaning="0 undetermined, 1 local, 2 long_range, 3 compression, 4 capacity_boundary.",
        healthy="Advances to 2 or 3, and does not reach 4.",
        is_primary=True,
    ),
    MetricSpec(
        name="alert",
        meaning="0 if no alert is in force, 1 for a warning, 2 for a critical alert.",
        healthy="Stays at 0.",
        is_primary=True,
        is_per_set=False,
    ),
    MetricSpec(
        group="geom_select",
        name="guarded_loss",
        meaning="The probe's loss, raised while a critical alert is in force. For selecting a checkpoint.",
        healthy="Equals the logarithm of perplexity, and falls.",
        is_per_set=False,
    ),
    MetricSpec(
        group="geom_probe",
        name="seconds",
        meaning="Wall-clock time of the probe.",
        healthy="Falls as the stride rises.",
        is_per_set=False,
    ),
    MetricSpec(
        group="geom_probe",
        name="tokens_seen",
        meaning="Training tokens so far, for overlaying runs with different batch sizes.",
        healthy="Rises with the step.",
        is_per_set=False,
    ),
    *(
        MetricSpec(
            group="geom_health",
            name=name,
            meaning=meaning,
            healthy=healthy,
            is_primary=name in ("max_attention_logit", "held_out_loss"),
            is_per_set=False,
        )
        for name, (meaning, healthy) in _HEALTH.items()
    ),
)
