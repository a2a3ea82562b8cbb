"""Pure functions of tensors, arrays and strings. They know nothing of models, trainers or files."""
