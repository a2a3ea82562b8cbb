"""Computes states from windows of tokens, and metrics from states."""
