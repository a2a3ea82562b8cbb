"""The Lightning Trainer integration."""
