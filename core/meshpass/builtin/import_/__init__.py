"""From a torch.distributed.checkpoint folder to plain weight files."""
