"""Prints the replay benchmark's results as Markdown tables, with a column per server.

python -m benchmarks.results FILE
"""

import json
import sys
from collections import defaultdict
from collections.abc import Iterator
from pathlib import Path
from statistics import geometric_mean, median, median_low

from benchmarks.hard_turns import HARD_TURNS
from benchmarks.scenarios import SCENARIOS

PATCHED_SUFFIX = "+plugins"


def format_tables(file: Path) -> Iterator[str]:
    samples = defaultdict(lambda: defaultdict(list))
    for sample in map(json.loads, file.read_text().splitlines()):
        samples[sample["scenario"]][sample["server"]].append(sample)
    for scenarios in (SCENARIOS, HARD_TURNS):
        if rows := {name: samples[name] for name in scenarios if name in samples}:
            yield from _format_table(rows)


def _format_table(rows: dict[str, dict[str, list[dict]]]) -> Iterator[str]:
    """Seconds to the first token, and tokens prefilled. Means are over the complete rows."""
    servers = sorted({server for row in rows.values() for server in row})
    seconds = [
        {server: median(sample["ttft"] for sample in row[server]) for server in row}
        for row in rows.values()
    ]
    yield "\n" + _format_row("Scenario", *servers)
    yield "|---" + "|--:" * len(servers) + "|"
    for (name, row), times in zip(rows.items(), seconds, strict=True):
        tokens = {
            server: median_low(sample["prefilled"] for sample in row[server]) for server in row
        }
        yield _format_row(
            name,
            *(
                f"{times[server]:.3f} ({tokens[server]:,})" if server in row else ""
                for server in servers
            ),
        )
    complete_rows = [row for row in seconds if len(row) == len(servers)]
    stock_servers = [server for server in servers if not server.endswith(PATCHED_SUFFIX)]
    if complete_rows and stock_servers:
        means = [geometric_mean(row[server] for row in complete_rows) for server in servers]
        best_stock_mean = geometric_mean(
            min(row[server] for server in stock_servers) for row in complete_rows
        )
        yield _format_row(
            f"Geometric mean of {len(complete_rows)}", *(f"{mean:.3f}" for mean in means)
        )
        yield _format_row(
            "Lead over each row's fastest stock",
            *(f"{best_stock_mean / mean:.1f}x" for mean in means),
        )


def _format_row(*cells: str) -> str:
    return f"| {' | '.join(cells)} |"


if __name__ == "__main__":
    print(*format_tables(Path(sys.argv[1])), sep="\n")
