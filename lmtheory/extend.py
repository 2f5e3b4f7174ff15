"""The interface for processes and solvers, on which every built-in family is written.

A *process* says what the law is, one step at a time. A *solver* says how to read a batch under it,
and is optional. A `Reader` gives the exact Bayesian answers for any process, as `lt.Language` does
for text. The page "Processes and solvers" shows how these fit together.
"""

from ._execution.options import Execution
from ._interface.laws import AbstractLaw, Categorical, Moments, Normal
from ._interface.process import AbstractProcess
from ._interface.solver import Solver
from ._interface.steps import Request, Solution, Steps
from ._interface.trellis import Trellis
from ._numerics.sums import RunningSum
from ._numerics.underflow import trusted
from ._reader.reader import Reader
from ._solvers.hmm.solver import HMMSolver
from ._solvers.lookup import LookupSolver
from ._solvers.rows import AbstractRowsSolver, scan_steps
from ._storage.saving import saved_as

__all__ = [
    "AbstractLaw",
    "AbstractProcess",
    "AbstractRowsSolver",
    "Categorical",
    "Execution",
    "HMMSolver",
    "LookupSolver",
    "Moments",
    "Normal",
    "Reader",
    "Request",
    "RunningSum",
    "Solution",
    "Solver",
    "Steps",
    "Trellis",
    "saved_as",
    "scan_steps",
    "trusted",
]
