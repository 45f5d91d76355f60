"""The script's own training loop, around a compiled forward and backward."""

from meshpass.engine.loop.module import ParallelModule, engine_of, parallelize

__all__ = ["ParallelModule", "engine_of", "parallelize"]
