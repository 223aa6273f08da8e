"""`qmlx-plugins cache prune --hosts`. The files belong to the hosts, so it asks before deleting."""

import typer
from rich.filesize import decimal

from qmlx_plugins.cli.common import print_json, print_line, report_errors
from qmlx_plugins.hosts.rapid_mlx import orphaned_files
from qmlx_plugins.support.text import format_count


def prune_hosts(*, yes: bool, dry_run: bool, as_json: bool) -> None:
    with report_errors():
        directories = orphaned_files.get_host_directories()
        orphans = {
            host: orphaned_files.find_orphaned_files(directory)
            for host, directory in directories.items()
        }
        sizes = {host: sum(orphan.nbytes for orphan in orphans[host]) for host in orphans}
        for host, directory in directories.items():
            amount = (
                f"{format_count(len(orphans[host]), 'unkeyed checkpoint')} ({decimal(sizes[host])})"
            )
            print_line(f"{host}: {amount} in {directory}", err=as_json)
        is_confirmed = any(orphans.values()) and not dry_run
        is_confirmed = is_confirmed and (yes or typer.confirm("Delete them?", err=True))
        # Scan again: a server may have changed the directory during the confirmation prompt.
        orphans_to_delete = [
            orphan
            for host in (orphans if is_confirmed else ())
            for orphan in set(orphans[host])
            & set(orphaned_files.find_orphaned_files(directories[host]))
        ]
        for orphan in orphans_to_delete:
            orphan.delete_files()
    deleted_bytes = sum(orphan.nbytes for orphan in orphans_to_delete)
    if as_json:
        rows = [
            {
                "host": host,
                "folder": str(directories[host]),
                "checkpoints": len(orphans[host]),
                "bytes": sizes[host],
            }
            for host in directories
        ]
        return print_json({"dry_run": dry_run, "hosts": rows, "deleted_bytes": deleted_bytes})
    amount = f"{format_count(len(orphans_to_delete), 'checkpoint')} ({decimal(deleted_bytes)})"
    print_line(f"Deleted {amount}" if orphans_to_delete else "Nothing was deleted")
