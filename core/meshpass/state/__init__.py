"""Where weights and optimizer state live between steps, and checkpoints of them."""
