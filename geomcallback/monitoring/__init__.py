"""The monitor, which coordinates planning, probes, detection and sinks."""
