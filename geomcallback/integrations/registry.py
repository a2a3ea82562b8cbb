"""Every trainer integration. `docs/development.md` shows how to add one."""

# "MODULE:CLASS". These modules must not import their trainer.
INTEGRATIONS = [
    "geomcallback.integrations.huggingface.callback:HuggingFaceIntegration",
    "geomcallback.integrations.lightning.callback:LightningIntegration",
]
