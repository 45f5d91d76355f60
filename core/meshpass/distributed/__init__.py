"""Process groups, collectives, the launcher and the simulator."""

from meshpass.distributed.communicator import Communicator
from meshpass.distributed.launcher import launch
from meshpass.distributed.process_groups import current_world
from meshpass.distributed.simulator import SimulatedCommunicator, simulate

__all__ = ["Communicator", "SimulatedCommunicator", "current_world", "launch", "simulate"]
