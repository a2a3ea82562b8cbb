"""Figures and the HTML report. Imports no PyTorch."""
