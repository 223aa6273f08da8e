"""The `qmlx-lint` command. It uses argparse because start-up dominates a typical run."""

import argparse
import gc
import io
import os
import re
import sys
from collections import Counter
from collections.abc import Sequence
from contextlib import suppress
from pathlib import Path

from qmlx_plugins.chat.rules import Rule, Severity
from qmlx_plugins.lint import output
from qmlx_plugins.lint.checker import Checker
from qmlx_plugins.lint.findings import Finding
from qmlx_plugins.lint.rules import RULES
from qmlx_plugins.lint.settings import Settings, find_settings, matches_selectors
from qmlx_plugins.support.errors import ConfigError, InputError
from qmlx_plugins.support.text import escape_unprintable, format_count


def main(argv: Sequence[str] | None = None) -> int:
    """Return 0 on success, 1 for findings that fail the build, and 2 for an input error."""
    options = _build_parser().parse_intermixed_args(argv)
    if isinstance(sys.stdout, io.TextIOWrapper):
        sys.stdout.reconfigure(errors="backslashreplace")
    try:
        return _run_command(options)
    except (InputError, ConfigError, OSError) as error:
        for line in str(error).splitlines():
            _print_diagnostic("error", line)
        return 2
    except KeyboardInterrupt:
        return 130


def _build_parser() -> argparse.ArgumentParser:
    parser = argparse.ArgumentParser(
        prog="qmlx-lint",
        description="Find what makes a prompt change between turns, and so miss the prompt cache.",
        epilog="Exit status: 0 passed, 1 findings, 2 something could not be checked.",
    )
    add = parser.add_argument
    add("paths", nargs="*", metavar="PATH", help="files or directories, or - for standard input")
    add("--output-format", choices=output.FORMATS, default="full")
    for name, verb in ("--select", "report only"), ("--ignore", "leave out"):
        add(
            name,
            action="extend",
            type=_split_selectors,
            metavar="RULES",
            help=f"{verb} these: QL1,QL301",
        )
    add("--explain", metavar="RULE", help="describe a rule, or ALL, and exit")
    add("--fail-on", choices=list(map(str, Severity)), default="error", help="default: error")
    add("--exit-zero", action="store_true", help="exit with 0 whatever is found")
    add("--model", help="a model directory or cached repository, for its chat template")
    add("--config", type=Path, help="the qmlx.toml whose drop-in files add rules")
    add("--stdin-filename", metavar="NAME", help="the name, and so the kind, of standard input")
    add("--force-exclude", action="store_true", help="apply `exclude` to named files as well")
    add("--no-respect-gitignore", action="store_true", help="check ignored files too")
    add("--version", action="store_true", help="print the version and exit")
    return parser


def _split_selectors(selectors: str) -> list[str]:
    return selectors.replace(",", " ").split()


def _print_diagnostic(level: str, message: str) -> None:
    print(f"{level}: {escape_unprintable(message)}", file=sys.stderr)


def _run_command(options: argparse.Namespace) -> int:
    if options.version:
        from importlib.metadata import version

        print(f"qmlx-lint {version('qmlx-plugins')}")
        return 0
    plugin_rules, failed_plugins = _load_plugin_rules(options.config)
    known_rules = [*RULES.values(), *plugin_rules]
    if options.explain is not None:
        Settings([options.explain]).validate_selectors(known_rules)
        _write_output(
            "\n".join(
                output.describe_rule(r)
                for r in known_rules
                if matches_selectors([options.explain], r)
            )
        )
        return 0
    settings = find_settings(Path.cwd())
    settings.select = options.select or settings.select
    settings.ignore += options.ignore or []
    settings.validate_selectors(known_rules)
    checker = _check_paths(options, settings, plugin_rules)
    checker.errors += [
        f"plugin {name} failed, so its rules were not run" for name in failed_plugins
    ]
    return _report_results(checker, options)


def _load_plugin_rules(config: Path | None) -> tuple[list[Rule], list[str]]:
    from qmlx_plugins.plugins.manager import load_lint_rules

    (rules, failed_plugins), codes = load_lint_rules(config), set(RULES)
    for rule in rules:
        if not (isinstance(rule, Rule) and rule.check and isinstance(rule.severity, Severity)):
            raise InputError(f"a plugin gave {rule!r}, not a Rule with a Severity and a check")
        if rule.code in codes or not re.fullmatch(r"[A-Z]+[0-9]+", rule.code):
            raise InputError(f"a plugin's rule needs a code of its own, like AB001: {rule.code!r}")
        codes.add(rule.code)
    return rules, failed_plugins


def _check_paths(
    options: argparse.Namespace, settings: Settings, plugin_rules: list[Rule]
) -> Checker:
    model = None
    if options.model:
        from qmlx_plugins.lint.requests.model import Model  # slow to import

        model = Model(options.model)
    checker = Checker(settings, plugin_rules, model)
    for path in dict.fromkeys(options.paths or ["-" if options.stdin_filename else "."]):
        if path == "-":
            checker.check_stdin(options.stdin_filename)
        elif not (options.force_exclude and settings.excluded(Path(path))):
            checker.check_path(path, gitignore=not options.no_respect_gitignore)
    if model:
        checker.check_path(str(model.template_path))
    gc.disable()  # syntax trees live until exit, and collections would take a third of the time
    try:
        checker.check_source_files()
    finally:
        gc.freeze()  # otherwise the next collection, and the one at exit, would scan them all
        gc.enable()
    return checker


def _report_results(checker: Checker, options: argparse.Namespace) -> int:
    findings = checker.get_findings()
    colour = sys.stdout.isatty() or bool(os.environ.get("FORCE_COLOR"))
    text = output.FORMATS[options.output_format](findings, colour and not os.getenv("NO_COLOR"))
    if options.output_format in ("full", "concise"):
        text += _format_summary(checker, findings)
    elif checker.skipped_languages:
        _print_diagnostic("warning", _format_skipped_files(checker).rstrip())
    _write_output(text)
    for warning in checker.warnings:
        _print_diagnostic("warning", warning)
    for error in checker.errors:
        _print_diagnostic("error", error)
    if checker.errors:
        return 2
    failed = any(f.rule.severity.rank <= Severity(options.fail_on).rank for f in findings)
    return int(failed and not options.exit_zero)


def _write_output(text: str) -> None:
    with suppress(BrokenPipeError):
        sys.stdout.write(text)
        sys.stdout.flush()


def _format_summary(checker: Checker, findings: list[Finding]) -> str:
    if not checker.file_count and not findings:
        return _format_skipped_files(checker)
    totals = Counter(finding.rule.severity for finding in findings)
    found_text = ", ".join(
        format_count(totals[level], level) for level in Severity if totals[level]
    )
    scanned_text = format_count(checker.file_count, "file")
    if requests := sum(log.request_count for log in checker.logs):
        pairs = format_count(sum(log.pair_count for log in checker.logs), "pair")
        scanned_text += f" ({format_count(requests, 'request')}, {pairs} of consecutive turns)"
    return f"Found {found_text or 'nothing'} in {scanned_text}.\n" + _format_skipped_files(checker)


def _format_skipped_files(checker: Checker) -> str:
    skipped = checker.skipped_languages
    if not skipped:
        return ""
    counts = ", ".join(f"{total:,} {language}" for language, total in skipped.most_common())
    file_count = format_count(skipped.total(), "source file")
    return f"Skipped {file_count} in unsupported languages: {counts}.\n"
