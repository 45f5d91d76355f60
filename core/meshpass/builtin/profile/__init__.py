"""One trace of a step on all ranks."""
