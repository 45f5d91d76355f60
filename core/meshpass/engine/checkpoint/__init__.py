"""Checkpoints that load under any strategy. docs/checkpoints.md gives the format."""

from meshpass.engine.checkpoint.export import export_weights
from meshpass.engine.checkpoint.folder import has_resumable
from meshpass.engine.checkpoint.load import Loaded, load
from meshpass.engine.checkpoint.reader import Reader
from meshpass.engine.checkpoint.save import Snapshot, check_saveable, save

__all__ = ["Loaded", "Reader", "Snapshot", "check_saveable", "export_weights", "has_resumable", "load", "save"]
