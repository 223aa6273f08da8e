"""On generated formats, the transcript learner regenerates a request exactly or learns nothing."""

import json
from random import Random

import pytest

from qmlx_plugins.builtin.prefill_ahead.transforms import transcript_alignment
from qmlx_plugins.builtin.prefill_ahead.transforms.line_diff import apply_hunks, compute_hunks
from qmlx_plugins.builtin.prefill_ahead.transforms.transcript_alignment import align_transcript
from qmlx_plugins.chat.messages import Call, ParsedMessage

WORDS = [
    "index",
    "value",
    "the",
    "user",
    "tool:",
    "\n",
    "\n\n",
    "(",
    '"',
    "42",
    "é",
    "🙂",
    "buffer",
]
INSTRUCTION = "\n</log>\n\nSummarise the log above."
LABELS = [
    ("[{}]: ", ""),
    ("{}: ", ""),
    ("### {}\n", ""),
    ("<{}>\n", "\n</{}>"),
    ("<message role='{}'>", "</message>"),
]
MARKERS = ["", "...", "\n[truncated]", "\n({omitted} omitted)", " [{omitted:,} of {total:,} cut]"]
ARGUMENT_FORMATS = [
    lambda arguments: json.dumps(arguments, separators=(",", ":"), ensure_ascii=False),
    json.dumps,
    lambda arguments: json.dumps(arguments, indent=2, ensure_ascii=False),
    repr,
    lambda arguments: ", ".join(f"{k}={json.dumps(v)}" for k, v in arguments.items()),
]


def generate_text(random, word_count):
    words = random.choices(WORDS, k=word_count)
    return f"w{random.getrandbits(40):x} {' '.join(words)} w{random.getrandbits(40):x}"


def generate_history(random, round_count, has_system=False):
    history = []
    for _ in range(round_count):
        history.append(ParsedMessage("user", generate_text(random, random.randint(1, 30))))
        for _ in range(random.randint(0, 3)):
            arguments = [{"path": f"src/{random.random()}", "line": n} for n in range(3)]
            calls = tuple(
                Call(random.choice(["read", "run_tests"]), json.dumps(each))
                for each in arguments[: random.randint(1, 3)]
            )
            text, reasoning = (random.choice(["", generate_text(random, 8)]) for _ in range(2))
            history.append(ParsedMessage("assistant", text, calls, reasoning))
            for _ in calls:
                result = generate_text(random, random.choice([2, 20, 200, 900]))
                history.append(ParsedMessage("tool", result))
        history.append(ParsedMessage("assistant", generate_text(random, 20)))
        if has_system and random.random() < 0.5:
            history.append(ParsedMessage("system", generate_text(random, 6)))
    return history


class GeneratedFormat:
    """A client's serialiser, written independently of the learner's model of a transcript."""

    def __init__(self, random):
        self.opening, self.closing = random.choice(LABELS)
        self.separator = random.choice(["\n", "\n\n", "\n---\n"])
        self.limit, self.marker = random.choice([None, 300, 500, 1024]), random.choice(MARKERS)
        self.call_template = random.choice(["{}({})", "{} {}", "name={} input={}"])
        self.format_arguments = random.choice(ARGUMENT_FORMATS)
        self.prefix = random.choice(["", "<log>\n", "Here is the conversation so far:\n\n"])
        flags = [random.random() < 0.5 for _ in range(6)]
        self.has_reasoning, self.has_system, self.has_empty_text = flags[:3]
        self.interleaves, self.counts_utf16, self.names_results = flags[3:]

    def format_part(self, role, text):
        return self.opening.format(role) + text + self.closing.format(role)

    def format_result(self, call, text):
        encoding, width = ("utf-16-le", 2) if self.counts_utf16 else ("utf-32-le", 4)
        data = text.encode(encoding)
        if self.limit and (total := len(data) // width) > self.limit:
            marker = self.marker.format(omitted=total - self.limit, total=total)
            text = data[: self.limit * width].decode(encoding, "ignore") + marker
        name = f"{call.name} output" if self.names_results and not self.closing else "Result"
        return self.format_part(name, text)

    def format_history(self, history):
        parts = []
        for index, message in enumerate(history):
            if message.role == "tool" or (message.role == "system" and not self.has_system):
                continue
            if message.reasoning and self.has_reasoning:
                parts.append(self.format_part("Thinking", message.reasoning))
            if message.text or self.has_empty_text:
                parts.append(self.format_part(message.role.title(), message.text))
            calls, results = [], []
            for call, result in zip(message.calls, history[index + 1 :], strict=False):
                arguments = self.format_arguments(json.loads(call.arguments))
                text = self.call_template.format(call.name, arguments)
                calls.append(self.format_part("Call", text))
                results.append(self.format_result(call, result.text))
            pairs = [part for pair in zip(calls, results, strict=True) for part in pair]
            parts += pairs if self.interleaves else calls + results
        return self.prefix + self.separator.join(parts)


def render_alignment(alignment, history):
    return alignment.format.render_transcript(history, alignment.start).text


def strip_closing(client, text):
    return text.removesuffix(client.closing.format("Assistant"))


@pytest.mark.parametrize("batch", range(4))
def test_generated_formats_are_learned_exactly(batch):
    for seed in range(50 * batch, 50 * batch + 50):
        random = Random(seed)
        client = GeneratedFormat(random)
        history = generate_history(random, random.randint(2, 8), has_system=seed % 2)
        answers = [i + 1 for i, m in enumerate(history) if m.role == "assistant" and not m.calls]
        end = random.choice(answers[1:])
        transcript = client.format_history(history[:end])
        alignment = align_transcript(transcript + INSTRUCTION, history)
        assert alignment, f"seed {seed}"
        assert alignment.start == 0, f"seed {seed}"
        expected = strip_closing(client, transcript)
        assert render_alignment(alignment, history[:end]) == expected, f"seed {seed}"


def test_a_learned_format_predicts_another_conversation():
    wrong_seeds = []
    for seed in range(50):
        random = Random(seed)
        client = GeneratedFormat(random)
        observed, other = generate_history(random, 12), generate_history(random, 12)
        alignment = align_transcript(client.format_history(observed) + INSTRUCTION, observed)
        if render_alignment(alignment, other) != strip_closing(
            client, client.format_history(other)
        ):
            wrong_seeds.append(seed)
    assert len(wrong_seeds) <= 1  # a delimiter that was never observed is inferred by analogy


def test_a_transcript_can_start_with_another_role_than_the_observed_one():
    for seed in range(20):
        random = Random(seed)
        client, history = GeneratedFormat(random), generate_history(random, 8)
        alignment = align_transcript(client.format_history(history) + INSTRUCTION, history)
        start = next(i for i, m in enumerate(history) if m.role == "assistant" and not m.calls)
        expected = strip_closing(client, client.format_history(history[start:]))
        assert alignment.format.render_transcript(history, start).text == expected, f"seed {seed}"


def test_a_corrupted_transcript_is_regenerated_exactly_or_not_learned():
    rejected_count = 0
    for seed in range(24):
        random = Random(seed)
        history = generate_history(random, 2)
        text = GeneratedFormat(random).format_history(history)
        offset = random.randrange(len(text))
        text = text[:offset] + random.choice(["#", ""]) + text[offset + random.randint(1, 3) :]
        if alignment := align_transcript(text + INSTRUCTION, history):
            assert text.startswith(render_alignment(alignment, history[: alignment.end]))
        else:
            rejected_count += 1
    assert rejected_count > 12


def test_an_unrelated_text_is_not_learned():
    random = Random(0)
    text = GeneratedFormat(random).format_history(generate_history(random, 4))
    assert align_transcript(text, generate_history(random, 4)) is None


@pytest.fixture
def count_steps(monkeypatch):
    def count(text, history):
        calls = []
        spend_step = transcript_alignment.StepBudget.spend_step
        with monkeypatch.context() as patch:
            patch.setattr(
                transcript_alignment.StepBudget,
                "spend_step",
                lambda budget, size=0: calls.append(spend_step(budget, size)),
            )
            return align_transcript(text, history), len(calls)

    return count


def test_the_step_count_is_linear_in_the_request(count_steps):
    steps_per_message = []
    for round_count in (20, 320):
        history = generate_history(Random(1), round_count)
        text = GeneratedFormat(Random(1)).format_history(history)
        alignment, step_count = count_steps(text, history)
        assert alignment.end == len(history)
        steps_per_message.append(step_count / len(history))
    assert steps_per_message[1] < 1.5 * steps_per_message[0]


def test_an_ambiguous_text_stops_at_the_step_limit(count_steps):
    history = [ParsedMessage(("user", "assistant")[index % 2], "a" * 40) for index in range(400)]
    history.append(ParsedMessage("user", "a" * 40 + "b"))
    alignment, step_count = count_steps("a" * 100_000, history)
    assert alignment is None
    assert step_count <= 2 * transcript_alignment.BASE_STEP_COUNT


def test_hunks_reproduce_the_observed_edit_or_do_not_apply():
    for seed in range(200):
        random = Random(seed)
        old = [f"line {random.random()}" for _ in range(random.randint(0, 12))]
        new = [line for line in old if random.random() < 0.8]
        for number in range(random.randint(0, 3)):
            new.insert(random.randint(0, len(new)), f"added {number}")
        assert apply_hunks(compute_hunks(old, new), old) == new


@pytest.mark.parametrize(
    ("lines", "expected"),
    [
        (["rules", "cwd: /other"], ["rules", "cwd: /other", "", "Plan only."]),
        (["rules", "cwd: /other", "", "Plan only."], None),
    ],
)
def test_an_added_paragraph_applies_once_to_another_project(lines, expected):
    hunks = compute_hunks(["rules", "cwd: /one"], ["rules", "cwd: /one", "", "Plan only."])
    assert apply_hunks(hunks, lines) == expected
