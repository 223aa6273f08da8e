"""Time a warm turn beside another request's cold prefill, on each server with its default flags.

    python -m benchmarks.contention [--servers NAME ...] [--tokens 12000] [--modeled]

With --modeled, each forward pass sleeps for as long as the 122B needs, and computes nothing.
"""

import argparse
import tempfile
import time
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path
from statistics import median

from benchmarks.results import PATCHED_SUFFIX
from benchmarks.servers import PATCHABLE, PEERS
from benchmarks.sessions.__main__ import build_model
from benchmarks.sessions.modeled_server import SIMULATION_DIRECTORY, TOKENS_PER_SECOND
from tests.support.helpers import ScriptedChat
from tests.support.servers import Server, build_patched_command

ARRIVAL_FRACTIONS = (0.2, 0.45, 0.7)  # of the cold prefill, at which warm turns are sent
PAUSE_SECONDS = 3  # for idle work after a warm turn
HEADINGS = (
    "Server",
    "Cold prefill alone",
    "Warm turn alone",
    "Slowest warm turn beside it",
    "Cold prefill beside them",
)


def time_turn(chat: ScriptedChat, token_count: int = 24) -> float:
    """Return the seconds until the reply is complete."""
    started_at = time.perf_counter()
    chat.ask_question(token_count)
    return time.perf_counter() - started_at


def measure_server(server: Server, token_count: int) -> list[float]:
    """Return the seconds for each column of `HEADINGS`."""
    cold_seconds = time_turn(ScriptedChat(server, system=24, seed=1), token_count)
    chat, warm_samples = ScriptedChat(server, system=2000), []
    for _ in range(4):
        warm_samples.append(time_turn(chat))
        time.sleep(PAUSE_SECONDS)
    with ThreadPoolExecutor(1) as pool:
        started_at, contended_samples = time.perf_counter(), []
        cold_turn = pool.submit(time_turn, ScriptedChat(server, system=24, seed=2), token_count)
        for fraction in ARRIVAL_FRACTIONS:
            time.sleep(max(0, started_at + fraction * cold_seconds - time.perf_counter()))
            if not cold_turn.done():
                contended_samples.append(time_turn(chat))
        return [cold_seconds, median(warm_samples[1:]), max(contended_samples), cold_turn.result()]


def create_server(name: str, model: Path, home: Path, *, is_modeled: bool) -> Server:
    peer, environment = PEERS[name], {}
    if is_modeled:
        environment = {
            "PYTHONPATH": str(SIMULATION_DIRECTORY / "paced_model"),
            "PACED_MODEL_LOG": str(home / "passes"),
            "PACED_MODEL_TOKENS_PER_SECOND": str(TOKENS_PER_SECOND),
        }
    command = build_patched_command(peer.command) if name.endswith(PATCHED_SUFFIX) else peer.command
    return Server(command, model, home=home, python=peer.python, env=environment, timeout=1800)


def main() -> None:
    names = [name + suffix for name in PATCHABLE for suffix in ("", PATCHED_SUFFIX)]
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("--servers", nargs="+", choices=names, default=names)
    parser.add_argument("--tokens", type=int, default=12_000, help="length of the cold request")
    parser.add_argument("--modeled", action="store_true")
    options = parser.parse_args()
    print(f"| {' | '.join(HEADINGS)} |\n|---{'|--:' * (len(HEADINGS) - 1)}|")
    for name in options.servers:
        model = build_model(name)
        with (
            tempfile.TemporaryDirectory() as home,
            create_server(name, model, Path(home), is_modeled=options.modeled) as server,
        ):
            cells = (f"{seconds:.1f} s" for seconds in measure_server(server, options.tokens))
            print(f"| {name} | {' | '.join(cells)} |", flush=True)


if __name__ == "__main__":
    main()
