"""The training step, and what else changes the model."""
