"""Checkpoints that load under any strategy. docs/checkpoints.md gives the format."""

from meshpass.state.checkpoint.background import Saving
from meshpass.state.checkpoint.commit import Retention
from meshpass.state.checkpoint.contents import Snapshot
from meshpass.state.checkpoint.load import Loaded, load
from meshpass.state.checkpoint.reader import Reader
from meshpass.state.checkpoint.resume import newest_whole
from meshpass.state.checkpoint.save import Manner, Saver

__all__ = ["Loaded", "Manner", "Reader", "Retention", "Saver", "Saving", "Snapshot", "load", "newest_whole"]
