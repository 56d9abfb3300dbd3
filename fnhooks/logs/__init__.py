"""What a person sees of a run: rows of metrics, the progress bar, its pace and profiles."""
