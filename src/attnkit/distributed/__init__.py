"""Attention over a sequence that is sharded among the ranks of a process group."""

from .api import gather, mesh_attention, paged_attention, ring_attention, shard, ulysses_attention

__all__ = ["gather", "mesh_attention", "paged_attention", "ring_attention", "shard", "ulysses_attention"]
