"""Compiled steps on disk, so that a job's next launch neither captures nor compiles."""

from meshpass.engine.stored.cache import compile_or_load

__all__ = ["compile_or_load"]
