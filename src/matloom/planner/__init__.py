"""Will a model fit, how fast will it run, on what, and at what cost."""

from matloom.planner.planning import plan, rank_hardware
from matloom.planner.result import Plan

__all__ = ["Plan", "plan", "rank_hardware"]
