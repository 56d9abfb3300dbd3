"""What is known of torch's wrappers. No other folder touches their private attributes."""
