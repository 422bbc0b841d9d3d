"""What workers compute, and the graph that joins it."""
