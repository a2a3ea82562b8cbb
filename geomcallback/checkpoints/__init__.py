"""Discovery and loading of checkpoints."""
