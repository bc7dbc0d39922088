"""A planner per operation: from layouts and a device to tiles, grids and launches, by fixed rules."""

from matloom.gpu.plans.attention import plan_attention
from matloom.gpu.plans.linear import plan_linear
from matloom.gpu.plans.matmul import plan_matmul

__all__ = ["plan_attention", "plan_linear", "plan_matmul"]
