"""Records, their stored schema and its migrations. Imports no PyTorch."""
