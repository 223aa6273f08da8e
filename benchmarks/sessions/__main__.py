"""Replay the shapes of real agent sessions on servers, and report modeled minutes of waiting.

Each result is appended to the results file. A later run reuses it, unless the source of
qmlx-plugins has changed. docs/benchmarks.md describes the method.
"""

import argparse
import hashlib
import itertools
import json
import subprocess
import sys
import tempfile
import time
from dataclasses import asdict
from pathlib import Path

from filelock import FileLock

from benchmarks.results import PATCHED_SUFFIX
from benchmarks.servers import PATCHABLE, PEERS
from benchmarks.sessions.modeled_server import SIMULATION_DIRECTORY, ModeledServer
from benchmarks.sessions.player import SESSIONS, SessionPlayer, load_steps
from benchmarks.sessions.report import compute_figures, format_table
from qmlx_plugins.check.reply import Json

ROOT = Path(__file__).parents[2]
OUTPUT_DIRECTORY = ROOT / ".benchmarks"
SERVERS = [*PATCHABLE, *(f"{name}{PATCHED_SUFFIX}" for name in PATCHABLE)]
SWITCH_VALUES = {"off": [False], "on": [True], "both": [False, True]}


def run_python(server: str, *arguments: str) -> str:
    """Run the interpreter of `server`, and return its output."""
    return subprocess.check_output([PEERS[server].python, *arguments], cwd=ROOT, text=True)


def build_model(server: str) -> Path:
    """Build the model for `server` once. The hosts recognize Qwen3.5 by the directory's name."""
    has_tower = PEERS[server].has_vision_tower
    directory = OUTPUT_DIRECTORY / f"Qwen3.5-small{'-tower' if has_tower else ''}"
    with FileLock(f"{directory}.lock"):
        if not directory.exists():
            temporary = Path(f"{directory}.tmp")
            flags = ["--vision"] if has_tower else []
            run_python(server, "-m", "benchmarks.models", str(temporary), *flags)
            temporary.rename(directory)
    return directory


def hash_source(server: str) -> str:
    """Hash the qmlx-plugins and simulation sources that `server` runs. Empty if it is stock."""
    if not server.endswith(PATCHED_SUFFIX):
        return ""
    package = run_python(server, "-c", "import qmlx_plugins; print(*qmlx_plugins.__path__)")
    directories = Path(package.strip()), SIMULATION_DIRECTORY
    paths = [path for directory in directories for path in sorted(directory.rglob("*.py"))]
    return hashlib.sha256(b"".join(path.read_bytes() for path in paths)).hexdigest()[:12]


def play_case(case: Json, home: Path) -> Json:
    """Play one session on a new server with the home directory `home`, and return its figures."""
    name, started_at = case["server"], time.monotonic()
    config = f"stability.append_only = {json.dumps(case['append_only'])}\n{case['config']}"
    server = ModeledServer(
        name, build_model(name), home, config=config, simulated_mac=case["simulated_mac"]
    )
    with server:
        player = SessionPlayer(server)
        player.play_session(load_steps(case["session"])[: case["steps"]])
    lines = (f"{json.dumps(asdict(record))}\n" for record in player.records)
    (home / "requests.jsonl").write_text("".join(lines))
    events = server.read_store_events()[player.first_event_index :]
    return compute_figures(player.records, events) | {
        "logged_errors": server.log.count("qmlx-plugins failed"),
        "real_seconds": round(time.monotonic() - started_at),
    }


def list_cases(options: argparse.Namespace) -> list[Json]:
    sources = {server: hash_source(server) for server in options.servers}
    return [
        {
            "session": session,
            "server": server,
            "append_only": append_only,
            "simulated_mac": simulated_mac,
            "steps": options.steps,
            "config": options.config if sources[server] else "",
            "source": sources[server],
        }
        for session, server, simulated_mac in itertools.product(
            options.sessions, options.servers, SWITCH_VALUES[options.simulated_mac]
        )
        for append_only in SWITCH_VALUES[options.append_only if sources[server] else "off"]
    ]


def get_result(case: Json, options: argparse.Namespace) -> Json:
    """Return the result of `case` from the results file, playing it first if it is not there."""
    with options.results.open("a+") as file:
        file.seek(0)
        for result in map(json.loads, file):
            if case.items() <= result.items():
                return result
        prefix = f"{case['session']}-{case['server']}-"
        with tempfile.TemporaryDirectory(prefix=prefix) as home:
            if options.keep:
                home = tempfile.mkdtemp(prefix=prefix, dir=options.keep.absolute())
            result = case | play_case(case, Path(home))
        for stream in (file, sys.stderr):
            print(json.dumps(result), file=stream)
    return result


def parse_options() -> argparse.Namespace:
    parser = argparse.ArgumentParser(prog="python -m benchmarks.sessions", description=__doc__)
    add = parser.add_argument
    add("--servers", nargs="+", choices=SERVERS, default=SERVERS, help="default: all")
    add("--sessions", nargs="+", choices=SESSIONS, default=[*SESSIONS], help="default: all")
    add("--append-only", choices=SWITCH_VALUES, default="off", help="for patched servers")
    add("--simulated-mac", choices=SWITCH_VALUES, default="off", help="the 122B on a 96 GB Mac")
    add("--steps", type=int, help="play only this many steps of each session")
    add("--config", default="", help="more TOML text for qmlx-plugins")
    add("--results", type=Path, default=OUTPUT_DIRECTORY / "sessions.jsonl")
    add("--keep", type=Path, metavar="DIRECTORY", help="keep each run's logs and store here")
    options = parser.parse_args()
    if options.steps is not None and options.steps < 1:
        parser.error(f"--steps must be at least 1, not {options.steps}")
    if missing := [server for server in options.servers if not PEERS[server].python]:
        parser.error(f"{missing[0]} needs `scripts/setup rapid-mlx`, or QMLX_RAPID_PYTHON")
    return options


def main() -> None:
    options = parse_options()
    for directory in filter(None, (OUTPUT_DIRECTORY, options.results.parent, options.keep)):
        directory.mkdir(parents=True, exist_ok=True)
    results = [get_result(case, options) for case in list_cases(options)]
    print(*format_table(results), sep="\n")
    if any(result["logged_errors"] for result in results):
        sys.exit("qmlx-plugins logged errors, so these figures are suspect; see --keep")


if __name__ == "__main__":
    main()
