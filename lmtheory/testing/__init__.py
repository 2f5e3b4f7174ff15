"""Tests for a family of tasks or a process that you wrote."""

from ._contract import check_tasks
from ._process import check_process

__all__ = ["check_process", "check_tasks"]
