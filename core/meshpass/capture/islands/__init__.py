"""Code that cannot be captured runs eagerly, under autograd, as one op."""

from meshpass.capture.islands.island import Island
from meshpass.capture.islands.streams import Streams

__all__ = ["Island", "Streams"]
