"""The cost model and the schedule. Imports no PyTorch."""
