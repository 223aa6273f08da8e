"""After `cache clear` returns, the cleared text is not on disk, and no server writes it again."""

import json
from contextlib import suppress

import numpy as np
import pytest
from tokenizers import Tokenizer

from tests.support.commands import fetch_report, run_command
from tests.support.helpers import (
    ScriptedChat,
    assert_matches_cold,
    has_idle_prefill_finished,
    wait_until,
)

CONFIG = "[stability]\nappend_only = true\npin_lines = ['^Codeword:']"


class MarkedChat(ScriptedChat):
    """A conversation with a unique word in its system prompt, and another in its first message."""

    def __init__(self, server, name, seed):
        super().__init__(server, seed=seed)
        self.markers = [f" {name}inthesystemprompt", f" {name}inthefirstmessage"]
        self.messages[0]["content"] += f"\nCodeword:{self.markers[0]}\n"
        self.messages.append(
            {"role": "user", "content": f"See{self.markers[1]}. {self.generate_text(200)}"}
        )
        self.request_reply()
        self.ask_question(200)


def find_files_with(markers, store_directory, model):
    tokenizer = Tokenizer.from_file(str(model / "tokenizer.json"))
    patterns = [marker.strip().encode() for marker in markers]
    patterns += [np.array(tokenizer.encode(marker).ids, "<i8").tobytes() for marker in markers]
    matching_paths = set()
    for path in filter(lambda path: path.is_file(), store_directory.rglob("*")):
        with suppress(FileNotFoundError):
            if any(pattern in path.read_bytes() for pattern in patterns):
                matching_paths.add(path)
    return matching_paths


@pytest.mark.every_lane
@pytest.mark.long("vision", "text")
def test_clear_while_a_server_is_running(start_server, cold_server, model, tmp_path, config_file):
    server = start_server(config=CONFIG)

    def run_cache(*arguments):
        result = run_command(server.home, "cache", *arguments, "--config", config_file, "--json")
        assert result.returncode == 0, result.stderr
        return json.loads(result.stdout)

    def find_directories(chat):
        return {
            path.parent.name for path in find_files_with(chat.markers, tmp_path / "store", model)
        }

    def find_conversation_id(chat):
        groups = run_cache("ls")["groups"]
        return next((g["id"] for g in groups if chat.markers[1] in g["about"]), None)

    cleared, retained = MarkedChat(server, "alder", 1), MarkedChat(server, "birch", 2)
    wait_until(lambda: has_idle_prefill_finished(server))
    all_directories = {"v1", "turns-v1", "preambles-v1", "pins-v1"}
    wait_until(
        lambda: (
            find_directories(cleared) >= all_directories
            and find_directories(retained) >= all_directories
        )
    )
    run_cache("clear", wait_until(lambda: find_conversation_id(cleared)))
    assert find_directories(cleared) == set()
    assert find_directories(retained) >= all_directories

    server.restart()
    assert find_directories(cleared) == set()
    assert (
        assert_matches_cold(server, cold_server, retained.add_user_message()).prefilled_tokens < 100
    )

    fetch_report(server)
    run_cache("clear")
    assert find_directories(retained) == set()
    resent = MarkedChat(server, "alder", 1)
    server.stop()
    assert find_directories(retained) == set()
    assert find_directories(resent) >= all_directories
