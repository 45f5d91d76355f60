"""From a rank's program to kernel calls, from those to Python, and running that."""

from meshpass.codegen.emit import Code, generate
from meshpass.codegen.executor import Executable, Runtime, runtime_for
from meshpass.codegen.graphs import Graphs

__all__ = ["Code", "Executable", "Graphs", "Runtime", "generate", "runtime_for"]
