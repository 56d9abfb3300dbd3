"""What a person sees of a run: logs, the progress bar, its speed, profiles and `run.json`."""
