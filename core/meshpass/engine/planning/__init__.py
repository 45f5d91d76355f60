"""What a plugin needs to choose a strategy, and to offer choices to one that does."""

from meshpass.engine.planning.choices import Choice, Sketch
from meshpass.engine.planning.outline import Outline
from meshpass.engine.planning.workbench import Resolution, Resolver, Timer, Workbench, find_resolver

__all__ = ["Choice", "Outline", "Resolution", "Resolver", "Sketch", "Timer", "Workbench", "find_resolver"]
