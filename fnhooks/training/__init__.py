"""The training step, and the hooks that change or evaluate the model."""
