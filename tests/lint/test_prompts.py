"""Placeholders and roles in prompt files."""

import json

import pytest


@pytest.mark.parametrize(
    ("line", "code"),
    [
        ("Now: {current_time}", "QL101"),
        ("Now: {{ now() }}", "QL101"),
        ("## Time {#time}\n{now}", "QL101"),
        ("Now: ${CURRENT_TIME}", "QL101"),
        ("Now: $CURRENT_DATETIME", "QL101"),
        ("Now: %(timestamp)s", "QL101"),
        ("Now: {{currentDateTime}}", "QL101"),
        ("Now: {% now 'utc', '%H:%M' %}", "QL101"),
        ("{% set t = datetime.now() %}Now: {{ t }}", "QL101"),
        ("Nonce: {{ uuid4() }}", "QL102"),
        ("Mood: {{ moods | random }}", "QL102"),
        ("message_id: {message_id}", "QL103"),
        ("id: {{ message['id'] }}", "QL103"),
        ("Today: {{ now().strftime('%Y-%m-%d') }}", "QL104"),
        ("Today: {now:%A %d %B}", "QL104"),
        ("Today: {today}", "QL104"),
        ("At {time}", "QL106"),
        ("At {{ app_current_time }}", "QL101"),
        ("Today is {d}.", "QL104"),
        ("Files: $APP_WORK_DIR_LS", "QL107"),
        ("**Message ID:** {n}", "QL103"),
        ("Current time: {{ t }}", "QL106"),
        ('```json\n{"id": "{message_id}"}\n```', "QL106"),
        ("{% for m in memories %}- {{ m }}{% endfor %}", "QL107"),
        ("x-anthropic-billing-header: cch=1a2b3;", "QL304"),
    ],
)
def test_volatile_placeholders_in_a_system_prompt(lint, line, code):
    assert lint.get_codes("system.md", f"Be brief.\n{line}\n") == [code]


@pytest.mark.parametrize(
    "line",
    [
        "This policy took effect on 2031-01-05 at 10:00:00.",
        "An id looks like 123e4567-e89b-12d3-a456-426614174000, as in message_id: 12.",
        "Install {install_id} on {os}, for {user_name}, in session {session_id}.",
        "From {effective_date} until {end_time}; saved at {{ file.timestamp }}.",
        "The year is {{ now().year }}, or {{ now().strftime('%B %Y') }}.",
        "Offer {buy_now} within {days_from_now}, with {max_memories} notes.",
        "Run jq -c '{date: .date, user: .user}'.",
        "Write logs to logs/{timestamp}.log.",
        "{# {{ now() }} #}{% raw %}{{ now() }}{% endraw %}",
        "{% set now = 'noon' %}{{ now }}",
        "Run previous=$now in the loop.",
        "```sh\necho $TIMESTAMP\n```",
    ],
)
def test_constants_and_examples_are_not_reported(lint, line):
    assert lint.get_codes("system.md", f"Be brief.\n{line}\n") == []


@pytest.mark.parametrize(
    ("name", "codes"),
    [
        ("prompts/system/agent.txt", ["QL101"]),
        ("prompts/systemprompt.md", ["QL101"]),
        ("prompts/agent.md", ["QL106"]),
        ("prompts/user_turn.md", []),
        ("prompts/README.md", []),
        ("plans/notes-on-the-system-clock.md", []),
        ("system.j2", []),
    ],
)
def test_the_file_name_determines_the_severity(lint, name, codes):
    assert lint.get_codes(name, "It is {current_time}.") == codes


@pytest.mark.parametrize(
    ("line", "codes"),
    [
        ("Found: {timestamp}", []),
        ("Filed: {date}", []),
        ("Today: {date}", ["QL104"]),
    ],
)
def test_a_clock_in_a_file_of_unknown_role_must_refer_to_the_present(lint, line, codes):
    assert lint.get_codes("auditor.md", f"You are an auditor.\n{line}\n") == codes


@pytest.mark.parametrize(
    ("system", "user"),
    [("## System", "## User"), ("system:", "user:"), ('{{role "system"}}', '{{role "user"}}')],
)
def test_only_the_system_section_is_checked(lint, system, user):
    text = f"{system}\nAt {{{{now}}}}\n{user}\nAt {{{{now}}}}\n"
    assert lint.get_locations("chat.prompt", text) == [("QL101", 2, 4)]


MESSAGES = [{"role": role, "content": 'Say "é"\nat {now}'} for role in ("user", "system")]
FILES = [
    ("system.md", "你好\n日本語の時刻 {now}\n", 2, 8),
    ("a.yaml", "# é {now}\nuser: at {now}\nsystem_prompt: |\n  Hi.\n  At {now}\n", 5, 6),
    ("a.yml", "- content: !text 'At {now}'\n  role: system\n", 1, 22),
    ("a.toml", '# "{now}"\nuser = "{now}"\n[agent]\nsystem = """\nAt {now}"""\n', 5, 4),
    ("a.json", json.dumps({"messages": MESSAGES}, indent=1), 9, 35),
    ("a.py", 'import time\ndef f(): system_prompt = f"é {time.time()}"\n', 2, 31),
    ("a.ts", "// é\nconst systemPrompt = () => `é ${Date.now()}`;\n", 2, 33),
]


@pytest.mark.parametrize(("name", "text", "row", "column"), FILES, ids=[f[0] for f in FILES])
def test_positions_are_correct_with_a_bom_crlf_and_blank_lines(lint, name, text, row, column):
    assert lint.get_locations(name, text) == [("QL101", row, column)]
    saved = "\ufeff" + f"\n{text}\n\n".replace("\n", "\r\n")
    assert lint.get_locations(f"windows/{name.upper()}", saved) == [("QL101", row + 1, column)]


def test_application_settings_are_not_reported(lint):
    text = "log_format: '{timestamp} {request_id}'\nsystem:\n  banner: '{now}'\n"
    assert lint.get_codes("app.yaml", text) == []


def test_yaml_aliases_are_not_expanded(lint):
    levels = "".join(f"a{n + 1}: &a{n + 1} [*a{n}, *a{n}, *a{n}]\n" for n in range(60))
    assert lint.get_codes("a.yaml", f"a0: &a0 '{{now}}'\n{levels}system: *a0\n") == ["QL101"]
