"""The model, loss, optimizer and batch that a command is pointed at."""

from meshpass.engine.jobs.job import TrainingJob
from meshpass.engine.jobs.load import load_job
from meshpass.engine.jobs.options import BatchSizeOption, JobArgument, SequenceLengthOption, StrategyOption

__all__ = ["BatchSizeOption", "JobArgument", "SequenceLengthOption", "StrategyOption", "TrainingJob", "load_job"]
