"""What a checkpoint holds, how it comes back, and whether that was exact."""
