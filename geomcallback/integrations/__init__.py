"""One integration for each trainer, behind `GeomCallback` and `GeomMonitor`."""
