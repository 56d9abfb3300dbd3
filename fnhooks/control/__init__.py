"""What reaches a run from outside."""
