"""Checkpoints that load under any strategy. docs/checkpoints.md gives the format."""

from meshpass.state.checkpoint.folder import has_resumable
from meshpass.state.checkpoint.load import Loaded, load
from meshpass.state.checkpoint.reader import Reader
from meshpass.state.checkpoint.save import Snapshot, check_saveable, save

__all__ = ["Loaded", "Reader", "Snapshot", "check_saveable", "has_resumable", "load", "save"]
