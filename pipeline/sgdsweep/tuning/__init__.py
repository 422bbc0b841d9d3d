"""The stage that determines step sizes: stability limits, tuning and optimal schedules."""
