"""The store stays correct when its process gets SIGKILL at random times during writes."""

import os
import signal
import subprocess
import sys
import time
from random import Random

from tests.support.harness import EngineHarness, generate_tokens, load_test_model

KILL_COUNT = 200
LIMITS = 'memory_limit = 0\ndisk_limit = "3MB"'


def build_prompt(index):
    """Cycle through six growing conversations, so that files are added, pruned and evicted."""
    return generate_tokens(index % 6 + index // 60 * 6, 40 + 40 * (index // 6 % 10))


def write_until_killed(model, directory, first_index):
    harness = EngineHarness(load_test_model(model), directory, LIMITS)
    replace = os.replace

    def report_and_replace(source, target):  # lengthens the time before the rename
        if str(target).endswith((".kv", ".state")):
            print("writing", flush=True)
            time.sleep(0.002)
        replace(source, target)

    os.replace = report_and_replace
    for index in range(first_index, first_index + 1000):
        harness.run_prompt(build_prompt(index), continued=True)


def test_store_restores_correctly_after_every_kill(model, tmp_path):
    random, loaded_model, warm_count, partial_file_count = Random(0), load_test_model(model), 0, 0
    for kill_index in range(KILL_COUNT):
        program = (
            "from pathlib import Path; from tests.long.test_kills import write_until_killed; "
            f"write_until_killed(Path({str(model)!r}), Path({str(tmp_path)!r}), {3 * kill_index})"
        )
        with subprocess.Popen([sys.executable, "-c", program], stdout=subprocess.PIPE) as child:
            for _ in range(random.randint(1, 6)):
                assert child.stdout.readline() == b"writing\n"
            time.sleep(random.uniform(0, 0.005))
            child.send_signal(signal.SIGKILL)
        harness = EngineHarness(loaded_model, tmp_path, LIMITS)
        partial_file_count += bool(harness.list_files("tmp"))
        assert sum(path.stat().st_size for path in harness.list_files()) <= 3_000_000
        warm_count += sum(
            harness.run_verified_prompt(build_prompt(3 * kill_index + step), continued=True) > 0
            for step in range(3)
        )
    print(
        f"\n{KILL_COUNT} kills: {partial_file_count} left a partial file, "
        f"{warm_count} of {3 * KILL_COUNT} prompts were warm"
    )
    assert partial_file_count and warm_count > KILL_COUNT
