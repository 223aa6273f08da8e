"""Values that are followed through several files, classes and builders."""

import random
from textwrap import dedent

import pytest

STAMP_PY = 'import time\ndef stamp():\n    return f"At {time.time()}"\n'
STAMP_TS = "export const stamp = () => `At ${Date.now()}`\n"


def lint_files(lint, files):
    for name, text in files.items():
        lint.write_file(name, dedent(text))
    return [(f["code"], f["filename"], f["location"]["row"]) for f in lint.get_findings()]


@pytest.mark.parametrize(
    ("line", "call"),
    [
        ("from app.util.clock import stamp", "stamp()"),
        ("from .util.clock import stamp as made", "made()"),
        ("from app.util import stamp", "stamp()"),
        ("from .util import clock", "clock.stamp()"),
        ("import app.util.clock as c", "c.stamp()"),
    ],
)
def test_python_imports(lint, line, call):
    files = {"src/app/util/clock.py": STAMP_PY, "src/other/steady.py": "def stamp(): return 'Hi'"}
    files["src/app/chat.py"] = f"{line}\ndef ask(): send(model=1, system={call})"
    assert lint_files(lint, files) == [("QL101", "src/app/util/clock.py", 3)]
    assert "into a system prompt (src/app/chat.py:2)" in lint.out


@pytest.mark.parametrize(
    ("line", "call"),
    [
        ("import { stamp } from './util/clock.js'", "stamp()"),
        ("import { stamp as made } from '@/util/clock'", "made()"),
        ("import { stamp } from './util'", "stamp()"),
        ("import * as clock from './util/clock'", "clock.stamp()"),
        ("const { stamp } = require('./util/clock')", "stamp()"),
        ("const clock = require('./util/clock')", "clock.stamp()"),
    ],
)
def test_javascript_imports(lint, line, call):
    files = {"src/util/clock.ts": STAMP_TS, "lib/steady.ts": "export const stamp = () => 'Hi'"}
    files["src/chat.js"] = f"{line}\nconst ask = () => send({{ model, system: {call} }})"
    assert lint_files(lint, files) == [("QL101", "src/util/clock.ts", 1)]


def test_an_import_resolves_to_the_function_in_its_own_package(lint):
    files = {}
    for number in range(50):
        files[f"p{number}/util.py"] = STAMP_PY if number == 45 else "def stamp(): return 'Hi'"
        files[f"p{number}/chat.py"] = "from .util import stamp\ndef f(): system_prompt = stamp()"
    assert lint_files(lint, files) == [("QL101", "p45/util.py", 3)]


def test_an_argument_comes_from_a_caller_in_another_file_but_not_from_a_test(lint):
    files = {
        "chat.py": "def ask(a, b): send(model=1, system=f'''Rules: {a}\nMore: {b}''')",
        "main.py": "from chat import ask\ndef run(): ask(time.time(), 'Hi')",
        "tests/test_chat.py": "from chat import ask\ndef test(): ask('Hi', time.time())",
    }
    assert lint_files(lint, files) == [("QL101", "chat.py", 1)]


BUILDER = """
    class Text:
        def __init__(self):
            self.parts = []
        def add_section(self, title, body):
            self.parts.append(f"## {title}\\n{body}")
            return self
        def build(self):
            return "\\n".join(self.parts)
    """
REGISTRY = """
    class Registry:
        def __init__(self):
            self._known = {}
        def register(self, tool):
            self._known[tool.name] = tool
        def schemas(self):
            return %s(tool.schema() for tool in self._known.values())
    async def connect(session, registry: Registry):
        for tool in (await session.list_tools()).tools:
            registry.register(Wrapped(tool))
    """
AGENT = """
    from lib import Registry, Text, split, render, Context, Base
    """
PYTHON = {
    "builder": (
        BUILDER,
        "t = Text(); t.add_section('Now', f'At {time.time()}'); system_prompt = t.build()",
        "QL101",
    ),
    "chain": (
        BUILDER,
        "system_prompt = Text().add_section('Now', f'At {time.time()}').build()",
        "QL101",
    ),
    "registry": (REGISTRY % "list", "send(model=1, tools=Registry().schemas())", "QL105"),
    "sorted registry": (REGISTRY % "sorted", "send(model=1, tools=Registry().schemas())", ""),
    "tuple": ("def split(): return 'Hi', f'At {time.time()}'", "system_prompt, _ = split()", ""),
    "other half": (
        "def split(): return 'Hi', f'At {time.time()}'",
        "_, system_prompt = split()",
        "QL101",
    ),
    "keywords": (
        "def render(name, **values): return ENV.get_template(name).render(**values)",
        "system_prompt = render('a.j2', at=datetime.now())",
        "QL101",
    ),
    "replaced in a loop": (
        """
        def render(text, values):
            for key, value in values.items():
                text = text.replace(key, str(value))
            return text
        """,
        "system_prompt = render(RULES, {'<at>': datetime.now()})",
        "QL101",
    ),
    "property": (
        "class Context:\n  @property\n  def line(self): return f'At {time.time()}'",
        "system_prompt = Context().line",
        "QL101",
    ),
    "inherited": (
        "class Base:\n  def line(self): return f'At {time.time()}'\nclass Context(Base): pass",
        "system_prompt = Context().line()",
        "QL101",
    ),
    "object of unknown class": (
        "class Context:\n  def describe_host(self): return f'At {time.time()}'",
        "system_prompt = given.describe_host()",
        "QL101",
    ),
    "data class": (
        "class Context:\n  at: str\n  os: str",
        "c = Context(at=time.time(), os='mac'); system_prompt = f'On {c.os}, at {c.at}'",
        "QL101",
    ),
    "only for the user": (
        "def render(text): return f'Note: {text}'",
        "send(model=1, system=render('Hi'), messages=[UserMessage(render(time.time()))])",
        "",
    ),
    "imported set": (
        "Context = {'a', 'b'}",
        "schema = {'type': 'string', 'enum': list(Context)}",
        "QL105",
    ),
    "description": (
        "def render(): return f'As of {date.today()}'",
        "Tool(name='search', description=render(), parameters={})",
        "QL104",
    ),
}


@pytest.mark.parametrize(("library", "body", "codes"), PYTHON.values(), ids=PYTHON)
def test_python(lint, library, body, codes):
    files = {"lib.py": library, "agent.py": f"{dedent(AGENT)}def ask(given):\n    {body}"}
    assert [code for code, *_ in lint_files(lint, files)] == codes.split()


TYPESCRIPT = {
    "options": (
        "export function text({ os, at = '' }: Options) { return `On ${os}, at ${at}` }",
        "go({ model, system: text({ ...given, at: new Date().toISOString() }) })",
        "QL101",
    ),
    "unused option": (
        "export function text(options) { return `On ${options.os}` }",
        "go({ model, system: text({ os: 'mac', at: new Date() }) })",
        "",
    ),
    "getter": (
        "export class Host { get line() { return `At ${Date.now()}` } }",
        "const systemPrompt = new Host().line",
        "QL101",
    ),
    "injected": (
        "export class Host { line() { return `At ${Date.now()}` } }",
        "class A { constructor(private host: Host) {} systemPrompt() { return this.host.line() } }",
        "QL101",
    ),
    "table of sections": (
        "export const text = [() => 'Hi', () => `At ${Date.now()}`]",
        "let systemPrompt = ''; for (const part of text) systemPrompt += part()",
        "QL101",
    ),
    "mapped sections": (
        "export const text = () => [{ body: `At ${Date.now()}` }, { body: 'Hi' }]",
        "const systemPrompt = text().map((part) => part.body).filter(Boolean).join('')",
        "QL101",
    ),
    "day by options": (
        "export const text = (at) => new Intl.DateTimeFormat('en', { day: 'numeric' }).format(at)",
        "const systemPrompt = `On ${text(new Date())}`",
        "QL104",
    ),
    "server's tools": (
        "export async function text(client) { return (await client.listTools()).tools }",
        "const tools = []; (await text(given)).forEach((t) => tools.push(t)); go({ model, tools })",
        "QL105",
    ),
    "sorted tools": (
        "export async function text(client) { return (await client.listTools()).tools }",
        "go({ model, tools: (await text(given)).toSorted(byName) })",
        "",
    ),
    "notice": (
        "export const text = () => `Done at ${Date.now()}`",
        "show({ role: 'system', content: text(), timestamp: 5 })",
        "",
    ),
}


@pytest.mark.parametrize(("library", "body", "codes"), TYPESCRIPT.values(), ids=TYPESCRIPT)
def test_typescript(lint, library, body, codes):
    agent = f"import {{ text, Host }} from './lib'\nasync function ask(given) {{ {body} }}"
    findings = lint_files(lint, {"lib.ts": library, "agent.ts": agent})
    assert [code for code, *_ in findings] == codes.split()


def test_a_suppression_comment_applies_at_the_reported_line(lint):
    clock = STAMP_PY.rstrip() + "  # qmlx-lint: ignore[QL101]"
    files = {"clock.py": clock, "chat.py": "from clock import stamp\nsystem_prompt = stamp()"}
    assert [code for code, *_ in lint_files(lint, files)] == ["QL109"]
    files["chat.py"] = "from clock import stamp\ndef f(): system_prompt = stamp()"
    assert lint_files(lint, files) == []


def test_a_call_chain_can_exceed_the_recursion_limit(lint):
    steps = "".join(f"def f{n + 1}(): return f{n}()\n" for n in range(1500))
    edits = "    text = text.strip()\n" * 1500
    code = f"{STAMP_PY}f0 = stamp\n{steps}def ask():\n    text = f1500()\n{edits}"
    assert lint_files(lint, {"a.py": f"{code}    system_prompt = text"}) == [("QL101", "a.py", 3)]


def test_a_long_chain_of_callbacks(lint):
    steps = "".join(f"const f{n + 1} = (x) => x.map(f{n})\n" for n in range(100))
    code = f"const f0 = () => `At ${{Date.now()}}`\n{steps}const systemPrompt = (x) => f100(x)"
    assert lint_files(lint, {"a.ts": code}) == [("QL101", "a.ts", 1)]


@pytest.mark.parametrize("seed", range(10))
def test_a_clock_is_reported_if_and_only_if_the_prompt_calls_it(lint, seed):
    """Random call graphs, cycles included, with one function in each file."""
    rng, count = random.Random(seed), 25
    calls = [rng.sample(range(count), rng.randint(1, 2)) for _ in range(count)]
    clocks, files = set(rng.sample(range(count), 8)), {}
    for number, callees in enumerate(calls):
        imports = "; ".join(f"from m{n} import f{n}" for n in callees if n != number)
        parts = "".join(f" {{f{n}()}}" for n in callees) + " {time.time()}" * (number in clocks)
        files[f"m{number}.py"] = f"{imports}\ndef f{number}(): return f'Part{parts}'"
    files["chat.py"] = "from m0 import f0\ndef ask(): system_prompt = f0()"
    reached = {0}
    for _ in range(count):
        reached |= {callee for number in reached for callee in calls[number]}
    assert {path for _, path, _ in lint_files(lint, files)} == {
        f"m{n}.py" for n in reached & clocks
    }
