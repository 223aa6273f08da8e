"""`qmlx-plugins status`: the running server's state, cache statistics and latest turns."""

import json
from collections.abc import Iterator

from rich.filesize import decimal

from qmlx_plugins.cli.common import AsJson, Json, print_json, print_line
from qmlx_plugins.cli.durations import format_duration
from qmlx_plugins.cli.reports import Port, fetch_report, format_timestamp
from qmlx_plugins.support.text import format_count

SHOWN_TURNS = 10
SHOWN_REFUSALS = 3
BAR_WIDTH = 12
ROW_FORMAT = "{:>6}  {:>8}  {:<12}  {:>8}  {:>9}  {:>8}  {}"


def status(port: Port = None, as_json: AsJson = False) -> None:
    """Show what the running server's cache is doing."""
    report = fetch_report("status", port)
    if as_json:
        return print_json(report)
    for section in (_describe_server, _describe_activity, _describe_savings, _describe_store):
        for label, text in section(report):
            print_line(
                f"{label:<9}{text}", fg="yellow" if label in ("Problem", "Refused") else None
            )
        print_line()
    if turns := report["turns"][:SHOWN_TURNS]:
        print_line(
            ROW_FORMAT.format("uid", "time", "", "cached", "prefilled", "ttft", "").rstrip(),
            bold=True,
        )
        for turn in reversed(turns):
            print_line(_format_turn(turn), fg="yellow" if turn["cause"] else None)
    if cold_count := report["totals"]["cold_turns"]:
        print_line()
        print_line(f"Cold turns: {cold_count:,}. `qmlx-plugins why` has the fix.")


def _describe_server(report: Json) -> Iterator[tuple[str, str]]:
    from qmlx_plugins.install import installation

    host, config, plugins = report["host"], report["config"], report["plugins"]
    versions = f"{host['name']} {host['version']} with qmlx-plugins {report['version']}"
    yield "Server", f"{versions}, since {format_timestamp(report['started_at'])}"
    yield "Model", report["model"]["name"] or "none yet"
    yield "State", report["state"]["name"]
    yield "Page", report["page"]
    yield "Hooks", ", ".join(plugin["name"] for plugin in plugins if plugin["hooks"]) or "none"
    yield "Config", config["path"] + ("" if config["exists"] else " (no such file)")
    for section, settings in config["settings"].items():
        for key, value in settings.items():
            is_default = key == "keep_gpu_awake" and value
            if (
                not is_default
                and value not in (None, [])
                and key not in ("enabled", "disk_limit", "memory_limit")
            ):
                yield "", f"{section}.{key} = {json.dumps(value, ensure_ascii=False)}"
    for line in [*report["state"]["problems"], *installation.list_problems()]:
        yield "Problem", line


def _describe_activity(report: Json) -> Iterator[tuple[str, str]]:
    jobs = [*report["active"], *filter(None, [report["idle"]])]
    for job in jobs:
        remaining_seconds = job["seconds_left"]
        eta = (
            f", about {format_duration(max(1, remaining_seconds), 0)} left"
            if remaining_seconds
            else ""
        )
        yield "Now", f"{job['title']}: {job['doing']}{eta}"
        if job["cause"]:
            yield "", f"Cold: {job['cause']}"
    if not jobs:
        hint = "" if report["totals"]["turns"] else f" Point your client at {report['url']}/v1"
        yield "Now", f"Nothing is running.{hint}"
    for refusal in report["refusals"][:SHOWN_REFUSALS]:
        yield (
            "Refused",
            f"{format_timestamp(refusal['at'])} HTTP {refusal['status']} {refusal['reason']}",
        )


def _describe_savings(report: Json) -> Iterator[tuple[str, str]]:
    totals, predictions = report["totals"], report["ahead"]
    cached, saved_seconds = totals["cached_tokens"], totals["estimated_seconds_saved"]
    cached_fraction, tokens = totals["cached_share"] or 0, cached + totals["prefilled_tokens"]
    yield "Turns", f"{totals['turns']:,} ended, {report['running']:,} running"
    yield "Cached", f"{cached_fraction:.1%} of prompt tokens ({cached:,} of {tokens:,})"
    for bypass in report.get("bypasses", ()):
        yield "Bypassed", f"{format_count(bypass['count'], 'request')}: {bypass['reason']}"
    if saved_seconds is None:
        yield "Saved", "no estimate until a prefill has been timed"
    else:
        yield (
            "Saved",
            f"about {format_duration(saved_seconds)} (an estimate: cached tokens at prefill speed)",
        )
    if today := report.get("today"):  # a server of an earlier release reports none
        yield "Today", _format_today(today)
    prefill, decode = (
        _format_speed(totals[f"{phase}_tokens_per_second"]) for phase in ("prefill", "decode")
    )
    yield "Speed", f"prefill {prefill}, decode {decode}"
    accuracy = f"paid off in {predictions['right']:,} of {predictions['guesses']:,} turns"
    yield "Ahead", f"{accuracy}; {predictions['tokens']:,} tokens prefilled while idle"
    transforms = predictions.get("transforms", ())  # a server of an earlier release reports none
    for transform in transforms:
        counts = f"hits {transform['hits']:,}, misses {transform['misses']:,}"
        cost = (
            f"{transform['idle_tokens']:,} idle tokens{', retired' if transform['retired'] else ''}"
        )
        yield "Transform", f"{transform['client']}: {transform['description']}; {counts}, {cost}"
    scheduler = report.get("scheduler", {})  # a server that runs an older release has none
    for reason, refusal_count in scheduler.get("refused_predictions", {}).items():
        yield "", f"{refusal_count:,} refused: {reason}"


def _describe_store(report: Json) -> Iterator[tuple[str, str]]:
    memory, disk = report["memory"], report["disk"]
    yield "Memory", f"{decimal(memory['bytes'])} of {decimal(memory['limit'])}"
    scheduler = report.get("scheduler", {})
    if (max_tokens := scheduler.get("max_prompt_tokens")) is not None:
        yield "", f"a prompt of up to {max_tokens:,} tokens fits"
    if not scheduler.get("is_preemptive", True):
        yield "", "scheduling is off across ranks: prefills run in the host's order"
    used, written = f"{decimal(disk['bytes'])} of {decimal(disk['limit'])}", disk["written_today"]
    yield "Disk", f"{used}; {decimal(written)} written today" if disk["enabled"] else "off"


def _format_today(today: Json) -> str:
    saved = f"{format_duration(today['saved_seconds'], 1)} of prefill saved"
    if not today["lost"]:
        return f"{saved}, none lost"
    total = format_duration(sum(cause["seconds"] for cause in today["lost"]), 1)
    causes = (f"{cause['kind']} {format_duration(cause['seconds'], 1)}" for cause in today["lost"])
    return f"{saved}, {total} lost ({', '.join(causes)})"


def _format_turn(turn: Json) -> str:
    cached, prefilled = turn["cached_tokens"], turn["prefilled_tokens"]
    filled_width = round(BAR_WIDTH * cached / max(1, turn["prompt_tokens"]))
    wait_seconds = turn["first_token_seconds"]
    notes = ["" if turn["outcome"] == "finished" else turn["outcome"], turn["cause"]]
    return ROW_FORMAT.format(
        turn["uid"],
        format_timestamp(turn["started_at"])[-8:],
        ("#" * filled_width).ljust(BAR_WIDTH, "."),
        f"{cached:,}",
        f"{prefilled:,}",
        "-" if wait_seconds is None else format_duration(wait_seconds),
        "; ".join(filter(None, notes)),
    ).rstrip()


def _format_speed(tokens_per_second: float | None) -> str:
    return "not measured yet" if tokens_per_second is None else f"{tokens_per_second:,.0f} tokens/s"
