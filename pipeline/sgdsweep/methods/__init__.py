"""How the iterate moves: optimizers, averages and schedules."""
