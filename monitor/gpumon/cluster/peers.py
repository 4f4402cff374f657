"""Exchanges status between the nodes of a job through their shared directory."""

from __future__ import annotations

import contextlib
import os
from collections.abc import Mapping

from gpumon.storage.run_directory import RunDirectory


def initialize_job_directory(node: RunDirectory, metadata: Mapping[str, object]) -> None:
    """The first node to start writes the job's metadata, and links its output log as the job's."""
    if node.job_directory is not None and not node.job_directory.read_metadata():
        with contextlib.suppress(OSError):
            node.job_directory.update_metadata(**metadata)
            node.job_directory.output_path.symlink_to(node.output_path.relative_to(node.job_directory.path))


def sync_journal(node: RunDirectory) -> None:
    """Sync the journal of `node`, since a network file system may otherwise hide the writes from other nodes."""
    with contextlib.suppress(OSError), node.journal_path.open("rb") as journal:
        os.fdatasync(journal.fileno())


def publish_waiting_ranks(node: RunDirectory, rank_count: int | None) -> None:
    """`rank_count` is the number of this node's ranks if all wait for other ranks or have ended, or else None."""
    with contextlib.suppress(OSError):
        if node.job_directory is not None and node.read_metadata().get("waiting") != rank_count:
            node.update_metadata(waiting=rank_count)


def is_wait_unresolvable(node: RunDirectory, world_size: int) -> bool:
    """Whether no node can end the wait.

    That is so if each known node is waiting or has ended, and either one has ended or `world_size` ranks are waiting.
    """
    peers = [(peer, peer.read_metadata()) for peer in node.job_directory.list_nodes()] if node.job_directory else []
    if any(
        peer.is_live() and metadata.get("waiting") is None and "job_ended" not in metadata for peer, metadata in peers
    ):
        return False
    has_any_ended = any(metadata.get("waiting") is None for _, metadata in peers)
    return has_any_ended or sum(metadata["waiting"] for _, metadata in peers) >= world_size


def is_only_node(node: RunDirectory) -> bool:
    return node.job_directory is None or len(node.job_directory.list_nodes()) == 1
