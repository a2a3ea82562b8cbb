"""The sinks for experiment trackers. Each module imports its tracker's library."""
