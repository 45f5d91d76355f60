"""Running a strategy on simulated ranks beside plain PyTorch, and finding where they part."""
