"""From a checkpoint to plain weight files."""
