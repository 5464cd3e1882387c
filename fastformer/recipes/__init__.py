"""Training recipes: one loop, its checkpoints, and the data of each task."""
