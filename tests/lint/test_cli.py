"""The command: options, exit statuses, output formats, file discovery and plugins."""

import io
import json
import re
import subprocess
import sys
from pathlib import Path

import pytest

from qmlx_plugins.lint import checker, files
from qmlx_plugins.lint.rules import RULES
from tests.support.request_builders import build_turn, format_json_lines

VOLATILE_PROMPT = "Be brief.\nNow: {now}\n"
ROOT = Path(__file__).parents[2]


def test_full_output(lint):
    assert lint.run(lint.write_file("system.md", VOLATILE_PROMPT)) == 1
    assert lint.out == (
        "system.md:2:6: QL101 error: `now` puts the time of day into a system prompt"
        " (changes every second)\n"
        "  | Now: {now}\n"
        "  |      ^^^^^\n"
        "  = Read it once per conversation, or move it to the newest user message.\n"
        "\n"
        "Found 1 error in 1 file.\n"
    )


def test_only_errors_fail_the_build_by_default(lint):
    lint.write_file("agent.md", VOLATILE_PROMPT)
    assert lint.run(".") == 0
    assert lint.run(".", "--fail-on", "warning") == 1
    assert lint.run(".", "--fail-on", "warning", "--exit-zero") == 0


def test_request_log_findings_precede_static_findings(lint):
    lint.write_file("a/system.md", VOLATILE_PROMPT)
    lint.write_file(
        "z.jsonl", format_json_lines(build_turn(0, "On 2031-01-05"), build_turn(1, "On 2031-01-06"))
    )
    assert [finding["code"] for finding in lint.get_findings()] == ["QL303", "QL101"]


@pytest.mark.parametrize(
    ("name", "content", "cause"),
    [
        ("p.md", "café".encode("latin-1"), "not UTF-8"),
        ("p.md", "Hi".encode("utf-16-le"), "line 1 holds a NUL byte"),
        ("p.py", "x = 1\n\0", "line 2 holds a NUL byte"),
        ("p.json", '{"system": ', "not valid JSON"),
        ("p.json", "[" * 100_000, "nested too deeply"),
        ("p.yaml", "system: [", "not valid YAML"),
        ("p.yaml", "[" * 300, "nested more than"),
        ("p.toml", "system = ", "not valid TOML"),
        ("p.py", "def (", "not valid Python"),
        ("p.ts", "const = {{{", "not valid JavaScript or TypeScript"),
        ("Agent.java", "class Agent {}", "Java source is not supported"),
        ("agent.cob", "DISPLAY 'Hi'.", "unsupported file type (.cob)"),
        ("agent", "#!/bin/sh\ndate", "a script without a suffix"),
        ("p.json", " \n", "the file is empty"),
        ("p.json", '{"system":\n\u201cHi\u201d}', "left double quotation mark (U+201C) at line 2"),
        ("p.jsonl", '{"a": 1}', "no OpenAI or Anthropic requests"),
    ],
    ids=lambda value: repr(value)[:20],
)
def test_an_invalid_file_is_reported_and_other_files_are_checked(lint, name, content, cause):
    assert (
        lint.run(lint.write_file(name, content), lint.write_file("system.md", VOLATILE_PROMPT)) == 2
    )
    assert lint.err.startswith(f"error: {name}: ")
    assert cause in lint.err
    assert "QL101" in lint.out


def test_missing_paths_empty_directories_and_oversized_files_are_errors(lint, monkeypatch):
    monkeypatch.setattr(checker, "MAX_FILE_LENGTH", 10)
    lint.write_file("empty/photo.png", "")
    assert lint.run("gone", "empty", lint.write_file("big.md", VOLATILE_PROMPT)) == 2
    for cause in ("gone: No such file", "empty: nothing to check", "big.md: larger than"):
        assert cause in lint.err


def test_skipped_source_files_are_counted_by_language(lint):
    for name in ("system.md", "A.java", "B.java", "c.rb", "photo.png"):
        lint.write_file(name, "Hi")
    expected = "Skipped 3 source files in unsupported languages: 2 Java, 1 Ruby.\n"
    assert lint.run() == 0
    assert lint.out == f"Found nothing in 1 file.\n{expected}"
    assert lint.get_findings() == []
    assert lint.err == f"warning: {expected}"


def test_select_ignore_and_explain(lint):
    text = "{now} {today} {message_id}"
    assert lint.get_codes("system.md", text, "--select", "QL103,date") == ["QL103", "QL104"]
    assert lint.get_codes("system.md", text, "--select=QL1", "--ignore=ql101,QL104") == ["QL103"]
    assert lint.run("--select", "QL9") == 2
    assert lint.run("--explain", "QL304") == 0
    assert "CLAUDE_CODE_ATTRIBUTION_HEADER=0" in lint.out


@pytest.mark.parametrize(
    ("name", "text"),
    [
        ("a.py", 'system_prompt = f"""\nAt {{time.time()}}\n"""  # {}\n'),
        ("a.ts", "// {}\nconst systemPrompt = `\nAt ${{Date.now()}}\n`\n"),
        ("a.yaml", "system: |  # {}\n  Hi.\n  At {{now}}\n"),
        ("a.toml", '# {}\nsystem = """\nAt {{now}}"""\n'),
        ("system.j2", "{{# {} #}}\nAt {{{{ now }}}}\n"),
    ],
)
def test_comments_outside_the_prompt_suppress(lint, name, text):
    assert lint.get_codes(name, text.format("qmlx-lint: ignore[QL102]")) != []
    for comment in ("ignore[QL101, QL109]", "ignore", "ignore-file"):
        assert lint.get_codes(name, text.format(f"qmlx-lint: {comment}")) == []


def test_settings_file(lint):
    for name in ("a/system.md", "b/system.md", "c/system.md"):
        lint.write_file(name, VOLATILE_PROMPT)
    table = '[tool.qmlx-lint]\nexclude = ["a/"]\nper-file-ignores = {"b/*.md" = ["QL101"]}'
    lint.write_file("pyproject.toml", table)
    assert [finding["filename"] for finding in lint.get_findings()] == ["c/system.md"]
    assert lint.run("a/system.md") == 1
    assert lint.run("a/system.md", "--force-exclude") == 0
    lint.write_file("qmlx-lint.toml", "ignor = []")
    assert lint.run() == 2
    assert "unknown setting `ignor`" in lint.err


def test_a_gitignore_that_re_includes_directories_does_not_hide_them(lint):
    lint.write_file(".gitignore", "# No files without a suffix\n*\n!*/\n!*.*\n\nbuild/\n")
    for name in ("a/b/system.md", "a/build/system.md"):
        lint.write_file(name, VOLATILE_PROMPT)
    assert [finding["filename"] for finding in lint.get_findings()] == ["a/b/system.md"]


def test_gitignore(lint):
    lint.write_file(".git/HEAD", "")
    lint.write_file(".gitignore", "*.txt\nlogs/\n")
    lint.write_file("p/keep/.gitignore", "!system.txt\n")
    for name in ("p/system.txt", "p/keep/system.txt", "logs/system.md", "p/node_modules/system.md"):
        lint.write_file(name, VOLATILE_PROMPT)
    assert [finding["filename"] for finding in lint.get_findings("p")] == ["p/keep/system.txt"]
    assert len(lint.get_findings("logs")) == 1
    assert len(lint.get_findings("--no-respect-gitignore")) == 3


@pytest.mark.parametrize(
    ("text", "arguments", "code"),
    [
        (VOLATILE_PROMPT, ["--stdin-filename", "system.md"], "QL101"),
        ("{{ now }} is the time", ["-"], "QL106"),
        ("\n" + format_json_lines(build_turn(0, "id: 1"), build_turn(1, "id: 2")), ["-"], "QL301"),
        (json.dumps([build_turn(0, "id: 1"), build_turn(1, "id: 2")], indent=1), ["-"], "QL301"),
    ],
)
def test_standard_input(lint, monkeypatch, text, arguments, code):
    monkeypatch.setattr(sys, "stdin", io.TextIOWrapper(io.BytesIO(text.encode())))
    assert [finding["code"] for finding in lint.get_findings(*arguments)] == [code]


def test_colour(lint, monkeypatch):
    monkeypatch.setenv("FORCE_COLOR", "1")
    lint.run(lint.write_file("system.md", VOLATILE_PROMPT))
    assert "\x1b[" in lint.out
    monkeypatch.setenv("NO_COLOR", "1")
    lint.run("system.md")
    assert "\x1b" not in lint.out


@pytest.mark.parametrize("output_format", ["full", "concise", "json", "github", "sarif"])
def test_file_text_is_escaped_in_every_output_format(lint, output_format):
    control_text = "\x1b[2J\x9b\u202e##[error]%0A"
    lint.write_file(
        f"::warning::\n{control_text}/system.md", control_text + VOLATILE_PROMPT.replace("\n", " ")
    )
    lint.write_file(
        "log.jsonl",
        format_json_lines(*(build_turn(n, f"{control_text}\ud800 id: {n}") for n in range(2))),
    )
    assert lint.run("--output-format", output_format) == 1
    assert not re.search("[\x1b\x9b\u202e]|##\\[", lint.out)
    commands = [line for line in lint.out.splitlines() if line.lstrip().startswith("::")]
    assert [line[:14] for line in commands] == ["::error title="] * (
        2 * (output_format == "github")
    )


def test_github_and_sarif(lint):
    name = lint.write_file("a,b/system.md", VOLATILE_PROMPT)
    lint.run(name, "--output-format", "github")
    assert lint.out.startswith(
        "::error title=qmlx-lint (QL101),file=a%2Cb/system.md,line=2,col=6::"
    )
    lint.run(name, "--output-format", "sarif")
    (run,) = json.loads(lint.out)["runs"]
    assert run["tool"]["driver"]["rules"][0]["id"] == run["results"][0]["ruleId"] == "QL101"
    assert run["results"][0]["locations"][0]["physicalLocation"] == {
        "artifactLocation": {"uri": "a%2Cb/system.md"},
        "region": {"startLine": 2, "startColumn": 6},
    }


def test_the_plugin_in_the_manual_works(lint):
    (plugin,) = re.findall(
        r"```python\n(.*?)```", (ROOT / "docs/reference/lint.md").read_text(), re.S
    )
    lint.write_file("hooks/weather.py", plugin)
    config = "--config", lint.write_file("qmlx.toml", '[hooks]\npaths = ["hooks/"]')
    (finding,) = lint.get_findings(lint.write_file("a.yaml", "system: It is {weather}."), *config)
    assert (finding["code"], finding["location"]) == ("ACME001", {"row": 1, "column": 15})
    assert lint.run("--explain", "ACME001", *config) == 0

    lint.write_file("hooks/weather.py", plugin.replace("prompt.text", "prompt.typo"))
    assert lint.run("a.yaml", *config) == 2
    assert "rule ACME001 failed" in lint.err
    lint.write_file("hooks/weather.py", plugin.replace("ACME001", "QL101"))
    assert lint.run("a.yaml", *config) == 2
    assert "a code of its own" in lint.err


@pytest.mark.parametrize(
    ("name", "layout"),
    [
        ("prompt.md", "## {role}\n{{weather}}\n"),
        ("prompt.yaml", "- role: {role}\n  content: It is {{weather}}.\n"),
        ("prompt.json", '[["{role}", "{{weather}}"]]'),
    ],
)
@pytest.mark.parametrize("role", ["system", "user", "assistant"])
def test_a_plugin_rule_receives_the_declared_role(lint, name, layout, role):
    (plugin,) = re.findall(
        r"```python\n(.*?)```", (ROOT / "docs/reference/lint.md").read_text(), re.S
    )
    lint.write_file("hooks/weather.py", plugin.replace('== "system"', f'== "{role}"'))
    config = "--config", lint.write_file("qmlx.toml", '[hooks]\npaths = ["hooks/"]')
    assert lint.get_codes(name, layout.format(role=role), *config) == ["ACME001"]


@pytest.mark.parametrize(
    "source",
    [
        "def (",
        "from qmlx_plugins import hookimpl\n@hookimpl\ndef qmlx_lint_rules(): 1 / 0",
        "from qmlx_plugins import hookimpl\n@hookimpl\ndef qmlx_lint_rules(): return 7",
    ],
)
@pytest.mark.logged_error("broken")
def test_a_broken_plugin_fails_the_build_and_the_other_rules_still_run(lint, source):
    lint.write_file("hooks/broken.py", source)
    config = "--config", lint.write_file("qmlx.toml", '[hooks]\npaths = ["hooks/"]')
    assert lint.run(lint.write_file("clean.yaml", "system: Be brief."), *config) == 2
    assert "plugin broken failed, so its rules were not run" in lint.err
    assert lint.run(lint.write_file("clock.yaml", "system: It is {now}."), *config) == 2
    assert "QL101" in lint.out


def test_the_manual_lists_every_rule_and_the_hook_matches_every_kind_of_file():
    manual = (ROOT / "docs/reference/lint.md").read_text()
    for rule in RULES.values():
        assert f"| {rule.code} | {rule.name} | {rule.severity} |" in manual
    (pattern,) = re.findall(r"files: '(.*)'", (ROOT / ".pre-commit-hooks.yaml").read_text())
    assert all(re.search(pattern, f"prompts/a{suffix.upper()}") for suffix in files.KINDS)


def test_no_heavy_library_is_imported(lint):
    lint.write_file("agent.py", "import mlx\nsystem = 'Hi'")
    lint.write_file("log.jsonl", format_json_lines(build_turn(0), build_turn(1)))
    script = "import sys; from qmlx_plugins.lint.cli import main; main([]); print(*sys.modules)"
    process = subprocess.run(
        [sys.executable, "-c", script], capture_output=True, text=True, check=True
    )
    assert "Found nothing in 2 files" in process.stdout
    assert not {"mlx", "mlx_lm", "transformers", "pydantic", "jinja2"} & set(process.stdout.split())


@pytest.mark.parametrize(
    ("name", "content"),
    [
        ("data/prompts.json", '{"system": '),
        ("chart/values.yaml", "system: [{{ .Values }}"),
        ("log.jsonl", '{"messages": [\n' * 20),
        ("notes.txt", "café".encode("latin-1")),
        ("old.py", "system_prompt = 1\n\0"),
        ("deep.ts", "const systemPrompt = " + "[" * 5000 + "]" * 5000),
        ("nested.ts", "const f = " + "() => " * 2000 + "go({ system: 1 })"),
    ],
    ids=lambda value: repr(value)[:20],
)
def test_an_invalid_file_in_a_directory_is_a_warning(lint, name, content):
    lint.write_file(name, content)
    assert lint.run() == 0
    assert lint.err.startswith(f"warning: {name}: not fully checked: ")
    assert lint.run(name) == 2


def test_an_unreadable_system_prompt_in_a_directory_is_an_error(lint):
    lint.write_file("prompts/system.md", VOLATILE_PROMPT.encode("utf-16"))
    assert lint.run("prompts") == 2


@pytest.mark.parametrize(
    ("name", "rest"),
    [
        ("dist/app.js", "var a=1;" * 2000),
        ("dist/app.mjs", "\nvar __commonJS = 1"),
        ("src/agent.test.ts", ""),
        ("tests/helpers.js", ""),
    ],
    ids=lambda value: value[:20],
)
def test_bundles_and_tests_are_skipped_unless_named(lint, name, rest):
    lint.write_file("README.md", "")
    assert lint.get_codes(name, "const systemPrompt = () => `At ${Date.now()}`;" + rest) == [
        "QL101"
    ]
    assert lint.get_findings() == []


def test_directory_depth_can_exceed_the_recursion_limit(lint):
    directory = Path()
    for _ in range(400):
        (directory := directory / "a").mkdir()
    (directory / "system.md").write_text(VOLATILE_PROMPT)
    limit = sys.getrecursionlimit()
    sys.setrecursionlimit(300)  # a path deeper than the usual limit is too long for macOS
    try:
        assert lint.run() == 1
    finally:
        sys.setrecursionlimit(limit)
