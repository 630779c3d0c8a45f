"""Products in which each row picks one of many matrices, at a cost that follows those picks."""

from brojax.ops._grouped._experts import routed_experts
from brojax.ops._grouped._matmul import grouped_matmul

__all__ = ["grouped_matmul", "routed_experts"]
