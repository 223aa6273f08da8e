"""Data flow within one Python or TypeScript file."""

from textwrap import dedent, indent

import pytest


def wrap_in_function(body):
    return "def ask(client, history, message, names):\n" + indent(dedent(body), "    ")


PYTHON = {
    "message": ('send([{"role": "system", "content": f"At {datetime.now()}"}])', "QL101"),
    "keyword": ('client.create(model="m", system="At " + time.ctime())', "QL101"),
    "class": ('SystemMessage(content="At %s" % time.time())', "QL101"),
    "pair": ('Template.from_messages([("system", f"Run {uuid.uuid4().hex}")])', "QL102"),
    "in place": ('history[0]["content"] = RULES.format(at=datetime.utcnow())', "QL101"),
    "parts": (
        """
        parts = ["Be brief."]
        if names:
            parts.append(f"At {datetime.now():%H:%M}")
        system_prompt = "\\n".join(parts)
        """,
        "QL101",
    ),
    "json": (
        """
        meta = {"message_id": message.id, "channel": "chat"}
        system_prompt = "Context: " + json.dumps(meta)
        """,
        "QL103",
    ),
    "counter": (
        """
        for message_id, text in enumerate(names):
            send({"role": "developer", "content": f"message_id: {message_id}"})
        """,
        "QL103",
    ),
    "stored id": ('job = {"key": uuid.uuid4()}; system_prompt = "Job " + job["key"]', ""),
    "default id": ('system_prompt = f"Job {message or uuid.uuid4()}"', ""),
    "scheduled time": ('next_run_at = time.time() + 60; system_prompt = f"Due {next_run_at}"', ""),
    "start of month": ('system_prompt = f"Since {date.today().replace(day=1)}"', ""),
    "day": ('system_prompt = f"Today is {datetime.now().date()}"', "QL104"),
    "iso day": ('system_prompt = "Today is " + datetime.now().isoformat()[:10]', "QL104"),
    "set of tools": ("client.create(tools=[schema(n) for n in set(names)])", "QL105"),
    "loop over set": (
        """
        tools = []
        for name in set(names) - {"rm", "dd"}:
            tools.append(REGISTRY[name])
        client.create(tools=tools)
        """,
        "QL105",
    ),
    "joined set": ('system_prompt = "Skills: " + ", ".join(set(names))', "QL105"),
    "shuffle": ("random.shuffle(names); client.create(tools=names)", "QL102"),
    "tool text": ('client.create(tools=[{"description": f"As of {time.time()}"}])', "QL101"),
    "unknown format": ('system_prompt = f"On {datetime.now().strftime(names)}"', "QL106"),
    "template": ('system_prompt = "It is {current_time}."', "QL106"),
    "listing": ('system_prompt = "Files: " + " ".join(os.listdir("."))', "QL107"),
    "Python 3.12 quotes": ('system_prompt = f"At {datetime.now().strftime("%H:%M")}"', "QL101"),
    "Python 3.14 template": ('system_prompt = t"At {datetime.now()}"', "QL101"),
    "search pattern": ('KEY = "{now}"; system_prompt = f"Be brief. {KEY}"', ""),
    "one-off prompt": ('text = f"You are a guide. It is {datetime.now()}."', ""),
    "stored time": ('created_at = datetime.now(); system_prompt = f"Saved {created_at}"', ""),
    "directory order": (
        'system_prompt = "Skills: " + ", ".join(p.stem for p in DIR.glob("*"))',
        "QL105",
    ),
    "memory search": ('system_prompt = f"Known: {client.memory.search(message)}"', "QL107"),
    "user message": ('send([{"role": "user", "content": f"At {datetime.now()}"}])', ""),
    "constant": ('system_prompt = f"Since {datetime(2031, 1, 5)}, in {date.today().year}"', ""),
    "constant name": ('message_id = 5; system_prompt = f"An id looks like {message_id}"', ""),
    "filled in": ('system_prompt = "It is {now}.".format(now="noon")', ""),
    "sorted": ("client.create(tools=[schema(n) for n in sorted(set(names))])", ""),
    "sorted in place": ("tools = list(set(names)); tools.sort(); client.create(tools=tools)", ""),
    "other field": ('x = {"at": time.time(), "os": "mac"}; system_prompt = "On " + x["os"]', ""),
    "beside": ('system_message = {"role": "system", "id": uuid4(), "content": "Hi"}', ""),
    "replaced": ('text = f"At {time.time()}"; text = "Hi"; system_prompt = text', ""),
    "condition": ('system_prompt = "Late" if time.time() > 9 else "Early"', ""),
    "session": ('session_id = uuid.uuid4(); system_prompt = f"Session {session_id}"', ""),
    "timing": ('start = time.time(); client.create(model="m", system=RULES, timeout=start)', ""),
}


@pytest.mark.parametrize(("body", "codes"), PYTHON.values(), ids=PYTHON)
def test_python(lint, body, codes):
    assert lint.get_codes("agent.py", wrap_in_function(body)) == codes.split()


def test_a_value_is_followed_through_helpers_and_reported_where_it_enters_the_text(lint):
    code = """\
        from time import time as clock
        def ask(client):
            send(client, header(stamp()))
        def send(client, text):
            client.chat([{"role": "system", "content": text}])
        def header(value):
            return f"Stamp: {value}"
        def stamp():
            return str(clock())
        """
    assert lint.get_locations("agent.py", dedent(code)) == [("QL101", 7, 22)]
    assert "`time.time()` (line 9)" in lint.out


def test_a_helper_that_rounds_a_clock_changes_its_cadence(lint):
    code = """
        def day(moment):
            return moment.strftime("%d %B")
        def build_system_prompt():
            return "Today is " + day(datetime.now())
        """
    assert lint.get_codes("agent.py", dedent(code)) == ["QL104"]


def test_a_constructor_value_is_a_warning(lint):
    code = """
        class Agent:
            def __init__(self):
                self.born = datetime.now()
            def system_prompt(self):
                return f"Born {self.born}"
        """
    assert lint.get_codes("agent.py", dedent(code)) == ["QL109"]


@pytest.mark.parametrize(
    ("value", "label", "codes"),
    [
        ("time.time()", "Time", ["QL106"]),
        ("time.time()", "Entry", []),
        ("uuid.uuid4()", "Run", []),
        ("set(names)", "Skills", []),
    ],
)
def test_an_attribute_that_a_method_stores_is_uncertain(lint, value, label, codes):
    code = f"""
        class Agent:
            def reset(self, names):
                self.state = {value}
            def system_prompt(self):
                return f"{label} {{self.state}}"
        """
    assert lint.get_codes("agent.py", dedent(code)) == codes


def test_a_uuid_in_a_top_level_loop_is_an_error(lint):
    code = 'while True:\n    send({"role": "system", "content": f"id: {uuid.uuid4()}"})\n'
    assert lint.get_codes("agent.py", code) == ["QL102"]


def test_code_is_not_executed_and_recursion_terminates(lint):
    code = "open('ran', 'w')\ndef system_prompt(n):\n    return system_prompt(n) + 'x'" + "+n" * 900
    assert lint.get_codes("agent.py", code) == []
    assert not (lint.directory / "ran").exists()


STREAM = """
    reply = ""
    try:
        for chunk in client.stream(history):
            reply += chunk
            {inside}
        {after}
    {clause}:
        {handler}
"""
SAVE = 'history.append({"role": "assistant", "content": reply})'


@pytest.mark.parametrize(
    ("inside", "after", "clause", "handler", "codes"),
    [
        ("if message.cancelled: return", SAVE, "finally", "pass", ["QL108"]),
        ("yield chunk", SAVE, "finally", "pass", ["QL108"]),
        ("pass", SAVE, "except KeyboardInterrupt", "pass", ["QL108"]),
        ("pass", SAVE, "except KeyboardInterrupt", SAVE, []),
        ("pass", SAVE, "except OSError", "pass", []),
        ("if message.cancelled: break", SAVE, "finally", "pass", []),
        ("yield chunk", "pass", "finally", SAVE, []),
    ],
)
def test_streaming_loops(lint, inside, after, clause, handler, codes):
    body = STREAM.format(inside=inside, after=after, clause=clause, handler=handler)
    assert lint.get_codes("agent.py", wrap_in_function(body)) == codes


TYPESCRIPT = {
    "message": ("send([{ role: 'system', content: `At ${new Date().toISOString()}` }])", "QL101"),
    "shorthand": ("const system = 'Run ' + crypto.randomUUID(); go({ model, system })", "QL102"),
    "helper": ("const at = (): number => Date.now(); let systemPrompt = `At ${at()}`", "QL101"),
    "options": (
        "function text(o) { return `At ${o.when}` }; go({ model, system: text({ when: Date() }) })",
        "QL101",
    ),
    "parts": ("const p = []; p.push(`id: ${msg.id}`); const systemPrompt = p.join('')", "QL103"),
    "day": ("const systemPrompt = `On ${new Date().toISOString().split('T')[0]}`", "QL104"),
    "moment": ("const systemPrompt = `On ${dayjs().format('YYYY-MM-DD')}`", "QL104"),
    "stream": (
        "let r = ''; for await (const c of stream) { if (stop) return; r += c }"
        "history.push({ role: 'assistant', content: r })",
        "QL108",
    ),
    "constant": ("const systemPrompt = `Since ${new Date('2031-01-05')}`", ""),
    "user": ("send([{ role: 'user', content: `At ${Date.now()}` }])", ""),
    "notice with an id": ("show({ id: 1, role: 'system', text: `Saved ${Date.now()}` })", ""),
    "stored listing": ("const systemPrompt = `Files: ${msg ?? fs.readdirSync('.')}`", ""),
    "list of system texts": ("msg.system.splice(1, 0, `At ${Date.now()}`)", "QL106"),
    "ordered set": ("go({ model, tools: [...new Set(names)] })", ""),
    "called at once": ("(() => { const systemPrompt = 'Hi' })()", ""),
}


@pytest.mark.parametrize(("body", "codes"), TYPESCRIPT.values(), ids=TYPESCRIPT)
def test_typescript(lint, body, codes):
    assert (
        lint.get_codes("agent.ts", f"export async function ask(msg) {{ {body} }}") == codes.split()
    )


def test_javascript_classes(lint):
    code = "class A { born = Date.now(); getSystemPrompt() { return `Born ${this.born}` } }"
    assert lint.get_codes("agent.mjs", code) == ["QL109"]
