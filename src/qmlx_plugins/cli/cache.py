"""`qmlx-plugins cache`: list and delete stored checkpoints, whether or not a server is running."""

import time
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager
from pathlib import Path
from typing import TYPE_CHECKING, Annotated

import typer
from rich.filesize import decimal

from qmlx_plugins.cli.common import (
    AsJson,
    CommandError,
    ConfigOption,
    print_json,
    print_line,
    report_errors,
)
from qmlx_plugins.cli.prune_hosts import prune_hosts
from qmlx_plugins.support.paths import find_config
from qmlx_plugins.support.text import format_count

if TYPE_CHECKING:
    from qmlx_plugins.store.disk import DiskTier
    from qmlx_plugins.store.file_format import CheckpointFile
    from qmlx_plugins.store.inventory import Group
    from qmlx_plugins.store.record_files import RecordFile

SECONDS_PER_DAY = 86_400
LOCK_TIMEOUT_SECONDS = 15
DryRun = Annotated[
    bool, typer.Option("--dry-run", help="Print what would change, without changing it.")
]
Ids = Annotated[list[str] | None, typer.Argument(help="IDs from `cache ls`. Default: all.")]

cache = typer.Typer(help="List and delete the checkpoints stored on disk.", no_args_is_help=True)


@cache.command()
def ls(
    show_all: Annotated[bool, typer.Option("--all", help="Do not collapse small rows.")] = False,
    checkpoints: Annotated[
        bool, typer.Option("--checkpoints", help="Also list each row's checkpoints.")
    ] = False,
    config: ConfigOption = None,
    as_json: AsJson = False,
) -> None:
    """List the stored checkpoints, grouped by conversation."""
    from qmlx_plugins.cli import cache_listing

    with _open_store(config, for_write=False) as disk:
        rows = cache_listing.build_rows(disk, with_checkpoints=checkpoints)
    if as_json:
        return print_json({"folder": str(disk.directory), "bytes": disk.nbytes, "groups": rows})
    if rows:
        cache_listing.print_rows(rows, collapse=not show_all)
    print_line(f"{decimal(disk.nbytes) if rows else 'Nothing'} in {disk.directory}")


@cache.command()
def prune(
    older_than: Annotated[
        int | None,
        typer.Option(
            min=1, max=36_500, metavar="DAYS", help="Also delete files unused for DAYS days."
        ),
    ] = None,
    hosts: Annotated[
        bool,
        typer.Option(
            "--hosts", help="Delete the unkeyed checkpoints of Rapid-MLX and qMLX instead."
        ),
    ] = False,
    yes: Annotated[
        bool, typer.Option("--yes", help="With --hosts: skip the confirmation.")
    ] = False,
    dry_run: DryRun = False,
    config: ConfigOption = None,
    as_json: AsJson = False,
) -> None:
    """Delete the stored files that no prompt can match."""
    if hosts and older_than:
        raise typer.BadParameter("--older-than cannot be combined with --hosts")
    if hosts:
        return prune_hosts(yes=yes, dry_run=dry_run, as_json=as_json)
    from qmlx_plugins.store import inventory

    with _open_store(config, for_write=not dry_run) as disk:
        cutoff = time.time() - older_than * SECONDS_PER_DAY if older_than else 0
        files_to_delete = inventory.find_prunable_files(disk.index, cutoff)
        old_records = [record for record in disk.records.list_files() if record.written_at < cutoff]
        if not dry_run:
            disk.delete_files(files_to_delete)
            disk.records.delete_files(old_records)
    _report_deleted(disk, [*files_to_delete, *old_records], dry_run, as_json)


@cache.command()
def clear(
    ids: Ids = None,
    dry_run: DryRun = False,
    config: ConfigOption = None,
    as_json: AsJson = False,
) -> None:
    """Delete everything in the store, including pins, or only the rows with the given IDs."""
    from qmlx_plugins.store import clearing, conversations, inventory

    with _open_store(config, for_write=not dry_run) as disk:
        if names := [name.lower() for name in ids or ()]:
            record_kinds = [name for name in names if name in inventory.group_records(disk)]
            group_ids = [name for name in names if name not in record_kinds]
            selected_groups = _select_groups(
                conversations.list_conversations(disk.index), group_ids
            )
            plan = clearing.plan_partial_clear(disk, selected_groups, record_kinds)
        else:
            plan = clearing.plan_total_clear(disk)
        if not dry_run and disk.directory.exists():
            clearing.execute_plan(disk, plan)
    _report_deleted(disk, [*plan.checkpoint_files, *plan.records], dry_run, as_json)


@cache.command()
def unpin(
    ids: Ids = None,
    dry_run: DryRun = False,
    config: ConfigOption = None,
    as_json: AsJson = False,
) -> None:
    """Allow prompts that `warm` pinned to be evicted. They stay cached until then."""
    from qmlx_plugins.store import inventory

    with _open_store(config, for_write=not dry_run) as disk:
        groups = inventory.list_groups(disk.index)
        selected_groups = (
            _select_groups(groups, ids)
            if ids
            else [group for group in groups if group.kind == "pinned"]
        )
        if unpinned_ids := [group.id for group in selected_groups if group.kind != "pinned"]:
            raise CommandError(f"not pinned: {', '.join(unpinned_ids)}")
        if not dry_run:
            for group in selected_groups:
                inventory.unpin_state(disk, group.members[0])
    if as_json:
        return print_json({"dry_run": dry_run, "unpinned": [group.id for group in selected_groups]})
    verb = "Would unpin" if dry_run else "Unpinned"
    print_line(f"{verb} {format_count(len(selected_groups), 'checkpoint')}")


def read_store(directory: Path) -> "DiskTier":
    """Return a snapshot of the store in `directory`, without creating files or taking locks."""
    from qmlx_plugins.store.disk import DiskTier

    disk = DiskTier(directory, rank=list)
    disk.refresh_index()
    disk.records.refresh_usage()
    return disk


@contextmanager
def _open_store(config: Path | None, *, for_write: bool) -> Iterator["DiskTier"]:
    """Yield the configured store. With `for_write`, hold its write locks meanwhile."""
    from filelock import Timeout

    from qmlx_plugins.config import load_config

    with report_errors():
        disk = read_store(load_config(find_config(config)).store.dir)
        try:
            with ExitStack() as locks:
                if for_write and disk.directory.parent.exists():
                    locks.enter_context(disk.lock_for_write(timeout=LOCK_TIMEOUT_SECONDS))
                    locks.enter_context(disk.records.create_lock(LOCK_TIMEOUT_SECONDS))
                    disk.records.refresh_usage()
                yield disk
        except Timeout as error:
            raise CommandError(
                f"another process has held {error.lock_file} for {LOCK_TIMEOUT_SECONDS} s; "
                "nothing was changed. "
                "Resume or end it: it may be a server stopped with Ctrl-Z"
            ) from None


def _select_groups(groups: "list[Group]", ids: list[str]) -> "list[Group]":
    """Return the groups with the given `ids`. Raise CommandError for an unknown ID."""
    requested_ids = dict.fromkeys(name.lower() for name in ids)
    if unknown_ids := [
        name for name in requested_ids if name not in {group.id for group in groups}
    ]:
        raise CommandError(
            f"nothing has the id {', '.join(unknown_ids)}; see `qmlx-plugins cache ls`"
        )
    return [group for group in groups if group.id in requested_ids]


def _report_deleted(
    disk: "DiskTier",
    files_to_delete: "list[CheckpointFile | RecordFile]",
    dry_run: bool,
    as_json: bool,
) -> None:
    nbytes = sum(file.nbytes for file in files_to_delete)
    if as_json:
        report = {"folder": str(disk.directory), "files": len(files_to_delete), "bytes": nbytes}
        return print_json(report | {"dry_run": dry_run})
    verb = "Would delete" if dry_run else "Deleted"
    file_count = format_count(len(files_to_delete), "file")
    print_line(f"{verb} {file_count} ({decimal(nbytes)}) in {disk.directory}")
