"""Builds and prints the rows of `qmlx-plugins cache ls`."""

import time
from collections import Counter
from typing import Any

from rich.filesize import decimal

from qmlx_plugins.cli.common import print_table
from qmlx_plugins.store import conversations, inventory
from qmlx_plugins.store.disk import DiskTier
from qmlx_plugins.store.record_files import RecordFile
from qmlx_plugins.support.text import format_count

Row = dict[str, Any]
HEADINGS = ["ID", "KIND", "MODEL", "CLIENT", "TOKENS", "SIZE", "LAST USED", "ABOUT"]
LARGEST_ROW_COUNT, LATEST_ROW_COUNT = 10, 3  # these rows are never collapsed
COLLAPSIBLE_KINDS = ("conversation", "system prompt")
EMPTY_ROW: Row = {
    **dict.fromkeys(("id", "model", "model_name", "client", "about", "latest", "unmatchable"), ""),
    "tokens": 0,
    "checkpoints": 0,
    "continues": None,
}


def build_rows(disk: DiskTier, *, with_checkpoints: bool = False) -> list[Row]:
    """Return one row per checkpoint group, then one per kind of record."""
    group_rows = [
        _build_group_row(group)
        | ({"checkpoint_list": _list_checkpoints(group)} if with_checkpoints else {})
        for group in conversations.list_conversations(disk.index)
    ]
    return [
        *group_rows,
        *(_build_records_row(kind, files) for kind, files in inventory.group_records(disk).items()),
    ]


def print_rows(rows: list[Row], *, collapse: bool) -> None:
    visible_rows = _collapse_rows(rows) if collapse else rows
    about_counts = Counter(row["about"] for row in visible_rows)
    cells = []
    for row in visible_rows:
        cells.append(_format_cells(row, is_ambiguous=about_counts[row["about"]] > 1))
        for checkpoint in row.get("checkpoint_list", ()):
            cells.append(
                _format_cells(
                    EMPTY_ROW | checkpoint | {"kind": f"  {checkpoint['role']}"}, is_ambiguous=False
                )
            )
    print_table(HEADINGS, cells, right=("TOKENS", "SIZE"))


def _build_group_row(group: inventory.Group) -> Row:
    row = EMPTY_ROW | {"id": group.id, "kind": group.kind, "bytes": group.nbytes}
    row |= {"used_at": group.used_at, "unmatchable": group.unmatchable_reason}
    if group.unmatchable_reason:
        return row
    label = group.label
    return row | {
        "model": group.members[0].model_id.weights[:8],
        "model_name": label.model,
        "client": label.client,
        "about": label.first_question or label.system,
        "latest": label.last_question,
        "tokens": max(state.end for state in group.members),
        "checkpoints": len(group.members),
        "continues": group.parent.id if group.parent else None,
    }


def _list_checkpoints(group: inventory.Group) -> list[Row]:
    """Return one row per checkpoint. `bytes` excludes KV, which checkpoints share."""
    states = [] if group.unmatchable_reason else sorted(group.members, key=lambda state: state.end)
    return [
        {
            "role": state.role,
            "tokens": state.end,
            "bytes": state.nbytes,
            "used_at": max(state.used_at, state.created_at),
        }
        for state in states
    ]


def _build_records_row(kind: str, files: list[RecordFile]) -> Row:
    return EMPTY_ROW | {
        "id": kind,
        "kind": "records",
        "bytes": sum(file.nbytes for file in files),
        "used_at": max(file.written_at for file in files),
        "about": format_count(len(files), "record"),
    }


def _collapse_rows(rows: list[Row]) -> list[Row]:
    """Replace the small rows with one summary row. `rows` is sorted most recently used first."""
    collapsible_rows = [row for row in rows if row["kind"] in COLLAPSIBLE_KINDS]
    largest_first = sorted(collapsible_rows[LATEST_ROW_COUNT:], key=lambda row: -row["bytes"])
    small_rows = largest_first[LARGEST_ROW_COUNT:]
    if len(small_rows) < 2:
        return rows
    small_ids = {row["id"] for row in small_rows}
    summary = EMPTY_ROW | {
        "kind": f"{len(small_rows):,} smaller",
        "bytes": sum(row["bytes"] for row in small_rows),
        "used_at": max(row["used_at"] for row in small_rows),
        "about": "--all lists them",
    }
    retained_rows = [row for row in rows if row["id"] not in small_ids]
    matchable_count = sum(bool(row["checkpoints"]) for row in retained_rows)
    return [*retained_rows[:matchable_count], summary, *retained_rows[matchable_count:]]


def _format_cells(row: Row, *, is_ambiguous: bool) -> list[str]:
    """Return the row's table cells. `is_ambiguous` means that another row has the same `about`."""
    about = row["about"] or row["unmatchable"]
    if is_ambiguous and row["latest"] not in ("", about):
        about = f"{about} -> {row['latest']}"
    elif not about and row["continues"]:
        about = f"continues {row['continues']}"
    return [
        row["id"],
        row["kind"],
        row["model_name"] or row["model"],
        row["client"],
        f"{row['tokens']:,}" if row["tokens"] else "",
        decimal(row["bytes"]),
        time.strftime("%Y-%m-%d %H:%M", time.localtime(row["used_at"])),
        about,
    ]
