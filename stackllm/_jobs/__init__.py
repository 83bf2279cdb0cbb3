"""Jobs of many calls that resume from a checkpoint."""
