"""Tests for a family of tasks that you wrote."""

from ._contract import check_tasks

__all__ = ["check_tasks"]
