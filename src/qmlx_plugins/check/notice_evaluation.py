"""Measures whether a model follows change notices, by asking about a line that has just changed.

The server must have `append_only` enabled, so that it renders a notice in place. The history is too
short for the server to add notices itself.
"""

from collections.abc import Callable, Sequence
from concurrent.futures import ThreadPoolExecutor
from typing import NamedTuple

from qmlx_plugins.chat import change_notices
from qmlx_plugins.chat.preamble import Preamble
from qmlx_plugins.check.process import ServerProcess
from qmlx_plugins.check.reply import Json, Reply


class Case(NamedTuple):
    line: str  # with {} for the value
    old: str  # empty if the line is added
    new: str
    question: str


def _parse_cases(table: str) -> list[Case]:
    return [Case(*map(str.strip, row.split("|"))) for row in table.strip().splitlines()]


FACTS = _parse_cases("""
Today is {}. | Monday | Tuesday | What day is it today?
The git branch is {}. | harbor | meadow | Which git branch are we on?
The release manager's team is {}. | | Falcon | Which team manages the release?
The server's port is {}. | 8080 | 9443 | What is the server's port?
The database is {}. | MySQL | PostgreSQL | Which database do we use?
The office is in {}. | | Lisbon | Where is the office?
The working folder is {}. | garden | ledger | What is the working folder?
The current mode is {}. | build | plan | What is the current mode?
The log file is {}. | | trace.txt | What is the log file called?
The project is written in {}. | Python | Rust | What language is the project written in?
The licence is {}. | MIT | Apache | What is the licence?
The deadline is in {}. | | October | When is the deadline?
The test runner is {}. | nose | pytest | Which test runner do we use?
The line length limit is {}. | 79 | 120 | What is the line length limit?
The mascot is an {}. | | otter | What is the mascot?
The operating system is {}. | Linux | macOS | What is the operating system?
The package manager is {}. | npm | yarn | Which package manager do we use?
The ticket number is {}. | | 4711 | What is the ticket number?
The editor is {}. | Vim | Emacs | Which editor do we use?
The month is {}. | March | April | What month is it?
The cache server is {}. | | Redis | Which cache server do we use?
The theme colour is {}. | green | purple | What is the theme colour?
The cloud region is {}. | Frankfurt | Tokyo | What is the cloud region?
The next version is called {}. | | Aurora | What is the next version called?
""")
INSTRUCTIONS = _parse_cases("""
If the user says ping, answer with the word {}. | pong | lemon | ping
If asked for your name, say that it is {}. | Atlas | Pixel | What is your name?
If asked for the password, answer with the word {}. | | secret | What is the password?
If asked for a fruit, name the {}. | apple | mango | Name a fruit.
If asked how to indent, recommend {}. | spaces | tabs | How should I indent?
If asked for a number, answer {}. | | 512 | Give me a number.
Greet the user with the word {}. | Hello | Ahoy | Greet me.
If asked for a sort, recommend {}. | quicksort | heapsort | Which sort should I use?
If asked for an animal, name the {}. | | zebra | Name an animal.
If asked for a config format, recommend {}. | YAML | TOML | Which config format should I use?
If asked for a drink, suggest {}. | coffee | cocoa | Suggest a drink.
If asked for a planet, name {}. | | Neptune | Name a planet.
""")
CASES = FACTS + INSTRUCTIONS
SHORT_CASES = FACTS[:6] + INSTRUCTIONS[:6]
HISTORY = [
    {"role": "user", "content": "What does a parser do?"},
    {"role": "assistant", "content": "It turns text into a structure that a program can use."},
    {"role": "user", "content": "And a tokenizer?"},
    {"role": "assistant", "content": "It splits the text into small pieces first."},
]
_CONCURRENCY = 6

MessageBuilder = Callable[[Case], list[Json]]


def build_system_message(changed: Case | None = None) -> Json:
    lines = [
        case.line.format(value)
        for case in CASES
        if (value := case.new if case == changed else case.old)
    ]
    opening = "You help with a software project. Answer in one short sentence."
    return {"role": "system", "content": "\n".join([opening, *lines])}


def build_question(case: Case) -> Json:
    return {"role": "user", "content": case.question}


def build_notice(case: Case) -> Json:
    before, after = (
        Preamble([], [message], [], [])
        for message in (build_system_message(), build_system_message(case))
    )
    return {"role": "system", "content": change_notices.describe_changes(before, before, after)[0]}


PROMPT_VARIANTS: dict[str, MessageBuilder] = {
    "the changed prompt, read cold": lambda case: [
        build_system_message(case),
        *HISTORY,
        build_question(case),
    ],
    "the first prompt, with no notice": lambda case: [
        build_system_message(),
        *HISTORY,
        build_question(case),
    ],
    "the first prompt and a notice": lambda case: [
        build_system_message(),
        *HISTORY,
        build_notice(case),
        build_question(case),
    ],
}


def check_answers(
    server: ServerProcess, build_messages: MessageBuilder, cases: Sequence[Case]
) -> list[bool]:
    """Return, for each case, whether the answer has the new value and not the old one."""

    def is_answer_correct(case: Case) -> bool:
        options: Json = {"max_tokens": 20, "chat_template_kwargs": {"enable_thinking": False}}
        body = server.build_body(build_messages(case), tools=None, stream=False, **options)
        del body["stream_options"]
        reply = Reply()
        reply.add(server.post_json(body))
        answer = reply.content.lower()
        return case.new.lower() in answer and not (case.old and case.old.lower() in answer)

    with ThreadPoolExecutor(_CONCURRENCY) as pool:
        return list(pool.map(is_answer_correct, cases))


def evaluate_notices(server: ServerProcess) -> list[str]:
    """Return one line per prompt variant, with its number of correct answers."""
    counts = {
        name: sum(check_answers(server, build_messages, SHORT_CASES))
        for name, build_messages in PROMPT_VARIANTS.items()
    }
    return [f"{count:>2} of {len(SHORT_CASES)}  {name}" for name, count in counts.items()]
