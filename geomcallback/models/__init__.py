"""Adapts users' models to one interface."""
