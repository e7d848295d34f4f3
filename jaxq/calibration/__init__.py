"""Running a model on example batches, to learn how best to round each weight."""
