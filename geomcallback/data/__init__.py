"""Converts texts, files and data sets to documents of token ids."""
