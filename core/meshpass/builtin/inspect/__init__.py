"""What a checkpoint holds, and what wrote it."""
