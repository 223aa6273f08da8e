"""`qmlx-plugins warm`: make the running server prefill a prompt and pin it."""

import json
import re
import time
from collections.abc import Iterable, Iterator
from contextlib import closing
from http.client import OK, HTTPException
from pathlib import Path
from typing import TYPE_CHECKING, Annotated, Any

import typer

from qmlx_plugins.chat.dialects import extract_usage
from qmlx_plugins.check.reply import Reply
from qmlx_plugins.cli.cache import read_store
from qmlx_plugins.cli.common import AsJson, CommandError, print_json, print_line, report_errors
from qmlx_plugins.cli.reports import Port, find_server
from qmlx_plugins.cli.warm_responses import create_responses_body
from qmlx_plugins.support.text import format_count
from qmlx_plugins.web.discovery import Server

if TYPE_CHECKING:
    from qmlx_plugins.cli.warm_selection import SelectedRequest

PIN_REQUEST_FIELDS = {
    "qmlx_pin": True,
    "max_tokens": 1,
    "stream": True,
    "stream_options": {"include_usage": True},
}
RESPONSES_OPTIONS = {"qmlx_pin": True, "max_output_tokens": 1, "stream": True, "model": "default"}
RESPONSES_HOSTS = ("rapid-mlx",)
PROGRESS_PATTERN = re.compile(rb": keepalive (\d+)/(\d+)")
WRITE_TIMEOUT_SECONDS = 30


def warm(
    file: Annotated[Path, typer.Argument(help="A system prompt as text, or recorded requests.")],
    tools: Annotated[Path | None, typer.Option(help="A JSON file with the prompt's tools.")] = None,
    model: Annotated[
        str | None, typer.Option(help="The model's name. Default: the loaded model.")
    ] = None,
    port: Port = None,
    as_json: AsJson = False,
) -> None:
    """Prefill a system prompt and its tools, and pin them, so that new conversations start warm."""
    from qmlx_plugins.cli.warm_input import read_request

    with report_errors():
        selection = read_request(file, tools)
        server = find_server(port)
        status, recorded = server.fetch_report("status"), selection.recorded or {}
        path, body = "/v1/chat/completions", selection.request | PIN_REQUEST_FIELDS
        if "input" in recorded and status["host"]["name"] in RESPONSES_HOSTS:
            body = create_responses_body(recorded, selection.request["tools"] if tools else None)
            path, body = "/v1/responses", body | RESPONSES_OPTIONS
        directory, started_at = _get_store_directory(status), time.time()
        reply = _read_reply(_send_request(server, path, body | ({"model": model} if model else {})))
        _wait_for_pin(directory, started_at)
    pinned = _describe_selection(selection)
    if as_json:
        counts = {"prompt_tokens": reply.prompt_tokens, "cached_tokens": reply.cached_tokens}
        return print_json({"server": server.url, **counts, "pinned": pinned})
    if selection.request_count > 1:
        print_line(
            f"The main conversation's latest request is number {selection.number} of "
            f"{selection.request_count}."
        )
    print_line(f"Prefilled {reply.prefilled_tokens:,} of {reply.prompt_tokens:,} tokens.")
    prompt = f'the system prompt "{pinned["system"]}"' if pinned["system"] else "no system prompt"
    print_line(f"Pinned {prompt} and {format_count(len(pinned['tools']), 'tool')}.")


def _describe_selection(selection: "SelectedRequest") -> dict[str, Any]:
    from qmlx_plugins.chat.messages import Chat
    from qmlx_plugins.engine.labels import get_system_excerpt

    chat = Chat.from_request(selection.request)
    tools = [tool.name for tool in chat.tools]
    return {"request": selection.number, "system": get_system_excerpt(chat), "tools": tools}


def _get_store_directory(status: dict[str, Any]) -> Path:
    """Return the server's store directory. Raise CommandError if the server cannot pin."""
    if not any("qmlx_plan_checkpoints" in plugin["hooks"] for plugin in status["plugins"]):
        raise CommandError("the server cannot pin anything while its hybrid_cache plugin is off")
    if not status["disk"]["enabled"]:
        raise CommandError("pins are kept on disk, and the server has store.restore = false")
    if status["config"]["settings"]["store"]["disk_limit"] == 0:
        raise CommandError('pins are kept on disk, and the server has store.disk_limit = "0GB"')
    return Path(status["config"]["settings"]["store"]["dir"])


def _send_request(server: Server, path: str, body: dict[str, Any]) -> Iterator[bytes]:
    """Yield the lines of the response. There is no timeout: they may be minutes apart."""
    headers = server.headers | {"Content-Type": "application/json"}
    try:
        with closing(server.open_connection(timeout=None)) as connection:
            connection.request("POST", path, json.dumps(body), headers)
            response = connection.getresponse()
            if response.status != OK:
                detail = response.read(500).decode(errors="replace")
                raise CommandError(
                    f"the server rejected the request (HTTP {response.status}): {detail}"
                )
            yield from response
    except (OSError, HTTPException) as error:
        raise CommandError(f"lost the connection to {server.url}: {error}") from None


def _read_reply(lines: Iterable[bytes]) -> Reply:
    """Show the prefill's progress, and return the reply with its token counts."""
    from rich.console import Console
    from rich.progress import Progress

    reply, console = Reply(), Console(stderr=True)
    with Progress(console=console, transient=True, disable=not console.is_terminal) as progress_bar:
        task = progress_bar.add_task("Prefilling", total=None)
        for line in lines:
            if progress := PROGRESS_PATTERN.match(line):
                progress_bar.update(
                    task, completed=int(progress[1]), total=int(progress[2]), refresh=True
                )
            elif line.startswith(b"data: {"):
                prompt_tokens, cached_tokens = extract_usage(json.loads(line[6:]))
                if prompt_tokens:
                    reply.prompt_tokens, reply.cached_tokens = prompt_tokens, cached_tokens
    if not reply.prompt_tokens:
        raise CommandError("the server's reply ended without token counts; see its log")
    return reply


def _wait_for_pin(directory: Path, since: float) -> None:
    """Wait for a pin used after the Unix time `since`. The server writes it after replying."""
    deadline = time.monotonic() + WRITE_TIMEOUT_SECONDS
    while time.monotonic() < deadline:
        states = read_store(directory).index.build_lineage()
        if any(state.role == "pinned" and state.used_at >= since for state in states):
            return
        time.sleep(0.2)
    raise CommandError(
        f"prefilled, but no pin reached {directory} in {WRITE_TIMEOUT_SECONDS} s; "
        "check store.disk_limit, and `qmlx-plugins status` for a problem"
    )
