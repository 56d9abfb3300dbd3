"""What runs hooks: their tree, the `Scope` through which they reach a run, and the ranks."""
