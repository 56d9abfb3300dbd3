"""What fires when, worked out without a run."""
