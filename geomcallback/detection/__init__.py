"""The stage classifier and the alert rules. Imports no PyTorch."""
