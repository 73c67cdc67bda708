"""What `run` and `serve` do when torchrun has started several of them."""

from __future__ import annotations

from typing import TYPE_CHECKING

import click

from moeedge.errors import MoeEdgeError
from moeedge.ranks import launched_rank

if TYPE_CHECKING:
    from moeedge.ranks.leader import Leader


def join_ranks(model: str, backend: str | None, threads: int | None, memory: int | None) -> Leader | None:
    """Only rank 0 returns. Any other computes its experts, and then ends the command."""
    if (rank := launched_rank()) is None:
        return None
    from moeedge import stages
    from moeedge.loading import check_threads
    from moeedge.ranks.follower import follow
    from moeedge.ranks.group import RankGroup
    from moeedge.ranks.leader import Leader

    if backend not in (None, "cpu"):
        raise MoeEdgeError("Several ranks run only on the cpu back end. Leave out --backend, or torchrun.")
    check_threads(threads)
    group, context = RankGroup(), click.get_current_context()
    context.call_on_close(group.close)
    if rank:
        follow(group, stages.as_bundle(model, "cpu"), threads, memory)
        context.exit()
    leader = Leader(group)
    context.call_on_close(leader.close)
    return leader
