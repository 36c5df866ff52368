"""Context parallelism: one sequence shared among the ranks of a process group, under any mask."""

from ._attention import attention
from ._deal import Deal, deal
from ._shard import Shard, shard

__all__ = ["Deal", "Shard", "attention", "deal", "shard"]
