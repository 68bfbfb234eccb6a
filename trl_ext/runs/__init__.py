"""A run's life: its folder, its checkpoints, the best model, and signals."""
