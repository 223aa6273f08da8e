"""How often SmolLM2-360M-Instruct follows a changed line, for each prompt variant.

pytest -s benchmarks/test_change_notices.py
"""

import json
import re
import shutil
from pathlib import Path

import mlx.core as mx
import pytest
from huggingface_hub import snapshot_download

from qmlx_plugins.chat.change_notices import describe_changes
from qmlx_plugins.chat.preamble import Preamble
from qmlx_plugins.check.notice_evaluation import (
    CASES,
    HISTORY,
    Case,
    build_question,
    build_system_message,
    check_answers,
)
from tests.support.servers import MLX_LM, Server, build_patched_command

OPENING = "You help the user. Answer in one short sentence."
ROOMS = ("kitchen", "bedroom", "garage")
SERVICES = ("billing", "search", "email")
ACTIONS = ("push to main", "edit the changelog", "restart the server")


def list_lamps(lit_room):
    return "\n".join(
        f"- name: {room} lamp\n  state: {'on' if room == lit_room else 'off'}" for room in ROOMS
    )


def list_services(stopped):
    states = {name: {"status": "down" if name == stopped else "up"} for name in SERVICES}
    return json.dumps(states, indent=2)


def list_rules(action, heading):
    rules = {"Never": ["delete a file"], "Always": ["run the tests"]}
    rules[heading].append(action)
    return "\n".join("\n- ".join([f"{name}:", *items]) for name, items in rules.items())


def generate_context_cases():
    """Yield cases in which the changed line means nothing alone, each with its two prompts."""
    for index, (room, service) in enumerate(zip(ROOMS, SERVICES, strict=True)):
        case = Case("", ROOMS[index - 1], room, "Which lamp is on?")
        yield case, list_lamps(None), list_lamps(room)
        case = Case("", SERVICES[index - 1], service, "Which service is down?")
        yield case, list_services(None), list_services(service)
    for action in ACTIONS:
        for old, new in (("Never", "Always"), ("Always", "Never")):
            case = Case("", old, new, f'Is "{action}" listed under Always or under Never?')
            yield case, list_rules(action, old), list_rules(action, new)


CONTEXT_PROMPTS = {
    case: [{"role": "system", "content": f"{OPENING}\n{text}"} for text in texts]
    for case, *texts in generate_context_cases()
}
PROMPTS = {
    case: [build_system_message(), build_system_message(case)] for case in CASES
} | CONTEXT_PROMPTS


def create_notice(case):
    old, new = (Preamble([], [message], [], []) for message in PROMPTS[case])
    return describe_changes(old, old, new)[0]


def add_system_notice(case, text):
    return [PROMPTS[case][0], *HISTORY, {"role": "system", "content": text}, build_question(case)]


PROMPT_VARIANTS = {
    "a notice": lambda case: add_system_notice(case, create_notice(case)),
    "a notice without locations": lambda case: add_system_notice(
        case, re.sub(r" \(line.*\):$", ":", create_notice(case), flags=re.MULTILINE)
    ),
    "the changed prompt, read cold": lambda case: [
        PROMPTS[case][1],
        *HISTORY,
        build_question(case),
    ],
    "no notice": lambda case: [PROMPTS[case][0], *HISTORY, build_question(case)],
    "a notice in the user's message": lambda case: [
        PROMPTS[case][0],
        *HISTORY,
        {"role": "user", "content": f"{create_notice(case)}\n\n{case.question}"},
    ],
}


@pytest.fixture(scope="module")
def server(tmp_path_factory):
    """Serve the model in float32, which a CPU multiplies much faster."""
    home = tmp_path_factory.mktemp("notes")
    files = ["*.json", "*.txt", "model.safetensors"]
    source = snapshot_download("HuggingFaceTB/SmolLM2-360M-Instruct", allow_patterns=files)
    directory = Path(shutil.copytree(source, home / "model"))
    weights = mx.load(f"{source}/model.safetensors")
    float32_weights = {name: array.astype(mx.float32) for name, array in weights.items()}
    mx.save_safetensors(str(directory / "model.safetensors"), float32_weights)
    config = json.loads((directory / "config.json").read_text()) | {"torch_dtype": "float32"}
    (directory / "config.json").write_text(json.dumps(config))
    (home / "qmlx.toml").write_text("store.restore = false\nstability.append_only = true")
    with Server(
        build_patched_command(MLX_LM, home / "qmlx.toml"), directory, timeout=1800
    ) as server:
        yield server


@pytest.mark.parametrize("name", PROMPT_VARIANTS)
def test_notes(server, name):
    for group, cases in (("single lines", CASES), ("lines in context", list(CONTEXT_PROMPTS))):
        correct_count = sum(check_answers(server, PROMPT_VARIANTS[name], cases))
        print(f"\n{name}, {group}: {correct_count} of {len(cases)}", flush=True)
    assert server.process.poll() is None
