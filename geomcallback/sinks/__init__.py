"""Where results go: the history file, TensorBoard and trackers."""
