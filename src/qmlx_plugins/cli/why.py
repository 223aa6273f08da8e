"""`qmlx-plugins why`: the causes of cold turns and long waits, their cost, and the fixes."""

from pathlib import Path
from typing import Annotated

import typer

from qmlx_plugins.cli.common import AsJson, Json, print_json, print_line, report_errors
from qmlx_plugins.cli.durations import format_duration
from qmlx_plugins.cli.reports import Port, fetch_report, format_timestamp
from qmlx_plugins.support.text import format_count


def why(
    last: Annotated[
        int,
        typer.Option(min=1, help="How many causes and waits to show; with --json, how many turns."),
    ] = 5,
    fix: Annotated[
        bool, typer.Option("--fix", help="Write the suggested settings to the server's config.")
    ] = False,
    verbose: Annotated[
        bool, typer.Option("--verbose", help="Also show the advice for the client's authors.")
    ] = False,
    port: Port = None,
    as_json: AsJson = False,
) -> None:
    """Show why turns were cold or slow, costliest cause first, and how to fix them."""
    report = fetch_report("why", port)
    causes, config = report["causes"][:last], report["config"]
    suggested_settings = _list_suggested_settings(causes)
    written_settings = suggested_settings if fix else []
    if written_settings:
        from qmlx_plugins.config.editing import add_settings

        with report_errors():
            add_settings(Path(config["path"]), written_settings)
    if as_json:
        extra_fields = {"written": written_settings} if fix else {}
        return print_json(report | {"turns": report["turns"][:last]} | extra_fields)
    for cause in causes:
        _print_cause(cause)
        if not fix:
            _print_fix(cause, report)
        if verbose and cause["fix"] != _get_user_fix(cause):
            print_line(f"  For the client's authors: {cause['fix']}")
        print_line()
    if omitted := len(report["causes"]) - len(causes):
        print_line(
            f"--last {len(report['causes'])} also shows {format_count(omitted, 'cheaper cause')}."
        )
    for wait in report.get("waits", [])[:last]:  # a server of an earlier release reports none
        _print_wait(wait)
        print_line()
    for bypass in report.get("bypasses", ()):
        print_line(
            f"The store was bypassed by {format_count(bypass['count'], 'request')}: "
            f"{bypass['reason']}"
        )
    if not report["watching"]:
        print_line("The stability plugin is off, so no cold turn is diagnosed. See hooks.enabled.")
    elif not causes:
        print_line("No turn has gone cold since the server started.")
    if config["problem"]:
        print_line(f"The config file is not in force: {config['problem']}", fg="yellow")
    if written_settings:
        print_line(f"Wrote this under [stability] in {config['path']}. It needs no restart.")
        for setting in written_settings:
            print_line(f"  {setting}", fg="cyan")
    elif fix:
        print_line("There is no setting to write.")
    elif suggested_settings:
        print_line("`qmlx-plugins why --fix` writes the first setting under each cause.")


def _list_suggested_settings(causes: list[Json]) -> list[str]:
    return list(
        dict.fromkeys(
            cause["setting"] for cause in causes if cause["setting"] and not cause["in_force"]
        )
    )


def _format_heading(turn: Json) -> str:
    client = turn.get("client") or "an unnamed client"
    return f"{format_timestamp(turn['started_at'])} uid={turn['uid']} {client}"


def _get_user_fix(cause: Json) -> str:
    return str(cause.get("user_fix", cause["fix"]))  # an earlier release reports only `fix`


def _print_wait(wait: Json) -> None:
    result = "for its first token" if wait["first_token_seconds"] else "and got no token"
    duration = format_duration(wait["seconds"], 1)
    print_line(f"{_format_heading(wait)} waited {duration} {result}", bold=True)
    for part in wait["parts"]:
        print_line(f"  {format_duration(part['seconds'], 1):>7}  {part['summary']}")


def _print_cause(cause: Json) -> None:
    label = cause["code"] or cause["kind"]
    cost = f"lost {cause['lost_tokens']:,} tokens"
    turns = f" in {cause['count']:,} turns" if cause["count"] > 1 else ""
    seconds = cause.get("lost_seconds")
    duration = f", {format_duration(seconds, 1)} of prefill" if seconds else ""
    print_line(f"{_format_heading(cause)} {cost}{turns} ({label}){duration}", bold=True)
    print_line(f"  {cause['summary']}")
    if cause["subject"]:
        print_line(f"  In: {cause['subject']}")
    if cause["old_text"]:
        print_line(f"  - {cause['old_text']}", fg="red")
    if cause["new_text"]:
        print_line(f"  + {cause['new_text']}", fg="green")


def _print_fix(cause: Json, report: Json) -> None:
    """Print the advice for the user, starting with the suggested setting."""
    setting, append_only = cause["setting"], report["append_only"]
    if cause["in_force"]:
        return print_line(f"  Now in force: {setting}")
    if not setting:
        return print_line(f"  Fix: {_get_user_fix(cause)}")
    saving_text = f"would have saved about {cause['append_only_tokens']:,} of these tokens"
    print_line(f"  Fix: set this under [stability] in {report['config']['path']}, with no restart:")
    merged_setting = cause.get("merged_setting", setting)  # absent in an earlier release
    print_line(f"    {merged_setting}", fg="cyan")
    if key := cause.get("replaced_key"):
        print_line(f"  It replaces any other {key} line, since a key can be set only once.")
    if setting == append_only["setting"]:
        print_line(f"  It tells the model of a change in a short notice, and {saving_text}.")
    elif cause["append_only_tokens"] and not append_only["in_force"]:
        print_line(f"  Or set `{append_only['setting']}`, which {saving_text}.")
    if user_fix := _get_user_fix(cause):
        print_line(f"  Or: {user_fix}")
