"""Dispatches each file to the reader for its kind, and collects the findings and errors."""

import io
import re
import sys
from collections import Counter
from collections.abc import Iterable, Iterator, Sequence
from contextlib import contextmanager
from pathlib import Path
from typing import TYPE_CHECKING, TextIO

from qmlx_plugins.chat.rules import Rule
from qmlx_plugins.lint import files, prompts, structured
from qmlx_plugins.lint.findings import Finding, PromptText
from qmlx_plugins.lint.requests import records
from qmlx_plugins.lint.requests.log import RequestLog
from qmlx_plugins.lint.settings import Settings, remove_suppressed
from qmlx_plugins.lint.source_text import PromptSegment, ScanResult, Source, SpanLocator
from qmlx_plugins.support.errors import InputError

if TYPE_CHECKING:
    from qmlx_plugins.lint.requests.model import Model

MAX_FILE_LENGTH = 8 * 2**20
_MAX_LINE_ERRORS = 10
# A data file in a directory is parsed only if its path or text matches this.
_DATA_HINT = re.compile(r'system|prompt|instruction|backstory|messages|"input')


class Checker:
    def __init__(
        self, settings: Settings, plugin_rules: Sequence[Rule] = (), model: "Model | None" = None
    ) -> None:
        self.file_count = 0
        self.errors: list[str] = []
        """Messages about input that could not be checked. Any of them makes the exit status 2."""
        self.warnings: list[str] = []
        """Messages about files in a directory that could not be checked."""
        self.skipped_languages: Counter[str] = Counter()
        """The number of source files in each unsupported language that directories contained."""
        self.logs = [RequestLog(model)]
        """`logs[0]` collects the files that contain one request each."""
        self._settings = settings
        self._plugin_rules = plugin_rules
        self._model = model
        self._findings: list[Finding] = []
        self._request_file_findings: list[Finding] = []
        self._source_files: dict[str, tuple[Source, str, bool]] = {}

    def check_path(self, path: str, gitignore: bool = True) -> None:
        if not Path(path).is_dir():
            return self._check_file(path, is_named=True)
        error_count, is_empty = len(self.errors), True
        for file in files.walk_directory(
            Path(path), self._settings.excluded, gitignore, self._report_error
        ):
            if language := files.get_unsupported_language(file):
                self.skipped_languages[language] += 1
            else:
                is_empty = False
                self._check_file(file, is_named=False)
        if is_empty and len(self.errors) == error_count:
            self._report_error(
                path, "nothing to check: no supported prompt, source or request files"
            )

    def check_source_files(self) -> None:
        """Analyse the collected source files together. Call this after every `check_path`."""
        if not self._source_files:
            return
        # Imported here, so that a run without source files does not load tree-sitter.
        from qmlx_plugins.lint.source.analysis import read_sources

        for source, scan in read_sources(list(self._source_files.values())):
            self._findings += self._finalize_scan(source, scan)
            if scan.error:
                self._report_error(source.path, scan.error, self._source_files[source.path][2])

    def check_stdin(self, name: str | None) -> None:
        stream = io.TextIOWrapper(sys.stdin.buffer, "utf-8-sig")
        with self._catch_errors(name or "-", is_named=True):
            self._check_stream(name or "-", stream, is_named=True)
        stream.detach()

    def get_findings(self) -> list[Finding]:
        """Return request log findings by descending cost, then the others by severity."""
        # A JSON file that pairs with another turn is a recorded request, so it has no placeholders.
        findings = [
            f for f in self._request_file_findings if f.path not in self.logs[0].paired_paths
        ]
        findings += self._findings + [
            finding for log in self.logs for finding in log.get_findings()
        ]
        return sorted(
            filter(self._settings.is_reported, dict.fromkeys(findings)),
            key=lambda f: (
                -f.evidence.read_again if f.evidence else 1,
                *(f.rule.severity.rank, f.path, f.line, f.column),
            ),
        )

    def _report_error(self, path: str, message: str, is_named: bool = True) -> None:
        """Record an error for a named file or a system prompt, and a warning for any other file."""
        if is_named or (
            files.get_file_kind(path) == "text" and prompts.infer_role_from_path(path) == "system"
        ):
            self.errors.append(f"{path}: {message}")
        else:
            self.warnings.append(f"{path}: not fully checked: {message}")

    @contextmanager
    def _catch_errors(self, path: str, is_named: bool) -> Iterator[None]:
        try:
            yield
        except OSError as error:
            self._report_error(path, error.strerror or str(error))
        except UnicodeDecodeError:
            self._report_error(path, "not UTF-8 text; save it as UTF-8", is_named)
        except RecursionError:
            self._report_error(path, "nested too deeply to check", is_named)
        except (InputError, ValueError) as error:
            self._report_error(path, str(error), is_named)

    def _check_file(self, path: str, is_named: bool) -> None:
        with self._catch_errors(path, is_named):
            if not is_named and not Path(path).is_file():
                raise InputError("not a regular file, or a broken link")
            with Path(path).open(encoding="utf-8-sig") as stream:
                self._check_stream(path, stream, is_named)

    def _check_stream(self, path: str, stream: TextIO, is_named: bool) -> None:
        kind, head = files.get_file_kind(path), ""
        if kind is None or kind == "jsonl":
            head, detected_kind = detect_format(stream)
            if kind is None:
                files.check_supported_type(path, head, detected_kind)
            kind = detected_kind if kind is None or head.strip()[:2] in ("[", "[{", "{") else kind
        if kind == "jsonl":
            self._check_lines(path, stream, head, is_named)
        else:
            limit = records.MAX_RECORD_LENGTH if kind == "json" else MAX_FILE_LENGTH
            source = Source(path, head + stream.read(limit + 1))
            if not is_named and files.is_bundle(path, source.text):
                return
            if len(source.text) > limit:
                hint = "; a larger log must be JSON Lines (.jsonl)" if kind == "json" else ""
                raise InputError(f"larger than the limit of {limit >> 20} MiB{hint}")
            self._check_source(source, kind, is_named)
        self.file_count += 1

    def _check_source(self, source: Source, kind: str, is_named: bool) -> None:
        if "\0" in source.text and (kind not in ("typescript", "tsx") or "\0" in source.text[:2]):
            line = source.get_line_number(source.text.index("\0"))
            raise InputError(f"line {line} holds a NUL byte; save the file as UTF-8 text")
        if kind in files.SOURCE_KINDS:
            self._source_files[source.path] = source, kind, is_named
            return
        if not (
            is_named or kind == "text" or _DATA_HINT.search(f"{source.path} {source.text}".lower())
        ):
            return
        if kind == "json":
            if is_named and not source.text.strip():
                raise InputError("the file is empty")
            return self._check_json(source)
        readers = {"yaml": structured.read_yaml, "toml": structured.read_toml}
        self._findings += self._finalize_scan(source, readers.get(kind, prompts.read_text)(source))

    def _check_lines(self, path: str, stream: TextIO, head: str, is_named: bool) -> None:
        line_errors: list[str] = []

        def report_line_error(message: str) -> None:
            if len(line_errors) == _MAX_LINE_ERRORS:
                raise InputError("too many bad lines; the rest was not read")
            line_errors.append(message)
            self._report_error(path, message, is_named)

        log = RequestLog(self._model)
        self.logs.append(log)
        for record in records.read_json_lines(path, head, stream, report_line_error):
            try:
                log.add_record(record)
            except (InputError, RecursionError) as error:
                report_line_error(f"line {record.source.first_line}: {error}")
        log.close()
        if is_named and not log.request_count and not line_errors:
            raise InputError("no OpenAI or Anthropic requests found")

    def _check_json(self, source: Source) -> None:
        documents = list(records.read_json_documents(source))
        log = self.logs[0] if len(documents) == 1 else RequestLog(self._model)
        request_count = log.request_count
        for record in documents:
            log.add_record(record)
        if log is not self.logs[0] and log.request_count:
            log.close()
            self.logs.append(log)
        if len(source.text) <= MAX_FILE_LENGTH and (len(documents) == 1 or not log.pair_count):
            scan = structured.read_json(source, [record.value for record in documents])
            destination = (
                self._request_file_findings if log.request_count > request_count else self._findings
            )
            destination += self._finalize_scan(source, scan)

    def _finalize_scan(self, source: Source, scan: ScanResult) -> list[Finding]:
        findings = scan.findings
        for rule in self._plugin_rules:
            try:
                findings += _run_rule(rule, source, scan.segments)
            except Exception as error:  # one plugin must not stop the others
                self._report_error(source.path, f"rule {rule.code} failed: {error!r}")
        return remove_suppressed(findings, source, scan.strings)


def detect_format(stream: TextIO) -> tuple[str, str]:
    """Read `stream` through its first non-blank line, and return that text and the format.

    The format is `jsonl`, `json` or `text`.
    """
    lines = []
    while (line := stream.readline(records.MAX_RECORD_LENGTH + 1)).isspace():
        lines.append(line)
    head = "".join(lines) + line
    if re.match(r'\s*\{\s*".*\}\s*$', line):
        return head, "jsonl"
    return head, "json" if re.match(r'\s*(\{\s*("|$)|\[\s*(\{\s*("|$)|$))', line) else "text"


def _run_rule(rule: Rule, source: Source, segments: Iterable[PromptSegment]) -> Iterator[Finding]:
    for segment in segments:
        locator = SpanLocator(source, segment)
        matches = (
            rule.check(PromptText(source.path, segment.text, segment.role)) if rule.check else ()
        )
        for match in sorted(matches, key=lambda match: match.start):
            span = locator.find_span(match.start, match.end)
            yield source.create_finding(rule, span, match.message, match.cadence)
