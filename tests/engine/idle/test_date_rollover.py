"""The next morning: a prompt that prints the date is prefilled with the new one."""

import time
from datetime import UTC, datetime
from types import SimpleNamespace

import psutil
import pytest

from qmlx_plugins.builtin.prefill_ahead import dates
from qmlx_plugins.chat.messages import Chat
from qmlx_plugins.engine.scheduler import power
from tests.support.agent import count_prefilled_tokens

DAY = 24 * 3600
SUNDAY = datetime(2027, 1, 31, 12, tzinfo=UTC).timestamp()


@pytest.fixture(autouse=True)
def zone():
    """Sets the time zone, at first to UTC."""
    with pytest.MonkeyPatch.context() as patch:

        def move(name):
            patch.setenv("TZ", name)
            time.tzset()

        move("UTC0")
        yield move
    time.tzset()


@pytest.fixture
def advance_day(monkeypatch):
    """Return a function that advances the wall clock by a day, as system sleep does."""

    def advance_clock():
        before = time.time
        monkeypatch.setattr(time, "time", lambda: before() + DAY)

    return advance_clock


def replace_dates(text, role="system", then=SUNDAY, now=SUNDAY + DAY):
    for change in dates.find_date_changes(
        Chat.from_request({"messages": [{"role": role, "content": text}]}), then, now
    ):
        text = text.replace(change.old, change.new, 1)
    return text


@pytest.mark.parametrize(
    ("old", "new"),
    [
        ("Today's date is 2027-01-31.", "Today's date is 2027-02-01."),
        ("  <current_date>2027-01-31</current_date>", "  <current_date>2027-02-01</current_date>"),
        ("  Today's date: Sun Jan 31 2027\r\n", "  Today's date: Mon Feb 01 2027\r\n"),
        (
            "Today is Sunday, January 31, 2027 (local).",
            "Today is Monday, February 1, 2027 (local).",
        ),
        ("Today's date is Sunday 31 January 2027", "Today's date is Monday 1 February 2027"),
        ("Today Date: 31 Jan 2027", "Today Date: 01 Feb 2027"),
        ("Current date: January 31st, 2027", "Current date: February 1st, 2027"),
        ("Date: 1/31/2027", "Date: 2/1/2027"),
        ("Date: 2027/01/31 (Sunday)", "Date: 2027/02/01 (Monday)"),
        ("今天是2027年1月31日星期日", "今天是2027年2月1日星期一"),
        ("The current month is January 2027.", "The current month is February 2027."),
        ("a1b2 2027-01-31 Fix it\nToday: 2027-01-31", "a1b2 2027-01-31 Fix it\nToday: 2027-02-01"),
    ],
)
@pytest.mark.parametrize("role", ["system", "user"])
def test_the_date_is_written_as_the_client_writes_it(old, new, role):
    assert replace_dates(old, role) == new


@pytest.mark.parametrize(
    ("text", "role"),
    [
        ("The policy's effective date is 2026-03-01.", "system"),
        ("Current time: 2027-01-31T12:00:07Z", "system"),
        ("Today is Sunday, January 31, 2027 at 12:00 PM", "system"),
        ("Why did the build of 2027-01-31 fail?", "user"),
        ("Today's ticket is 12027-01-315", "system"),
    ],
)
def test_other_dates_and_clocks_are_left(text, role):
    assert replace_dates(text, role) == text


def test_a_date_in_utc_changes_at_its_own_midnight(zone):
    zone("PST8")
    evening, text = SUNDAY + 15 * 3600, "Heute: 2027-02-01"  # it is still Sunday here
    assert replace_dates(text, then=evening, now=evening + 14 * 3600) == text
    assert replace_dates(text, then=evening, now=evening + 22 * 3600) == "Heute: 2027-02-02"


def set_date_line(client):
    """Put today's date in the system prompt, in place of any other."""
    rules = client.messages[0]["content"].partition("\nToday")[0]
    client.messages[0]["content"] = (
        f"{rules}\nToday's date: {time.strftime('%a %b %d %Y', get_local_time())}"
    )


def get_local_time():
    return time.localtime(time.time())


def run_dated_turns(client):
    set_date_line(client)
    for _ in range(2):
        client.add_user_message(tokens=200)
        client.run_turn()
    client.drain_idle_work()
    return client


def count_idle_tokens(client):
    before = client.harness.engine.idle_scheduler.prefilled_tokens
    client.drain_idle_work()
    return client.harness.engine.idle_scheduler.prefilled_tokens - before


@pytest.mark.parametrize("store", ["restore = false", 'memory_limit = "400KB"'])
@pytest.mark.parametrize("refreshes", [True, False])
def test_a_date_rollover_is_warm_with_either_date(agent, advance_day, store, refreshes):
    client = run_dated_turns(agent(store=store))
    for day in range(2):
        advance_day()
        assert (count_idle_tokens(client) > 400) == (refreshes or not day)
        if refreshes:
            set_date_line(client)
        client.add_user_message()
        guessed = refreshes or "memory_limit" not in store  # the usual guess must fit in memory
        assert count_prefilled_tokens(client.run_verified_turn()) <= (30 if guessed else 100)


def test_it_learns_that_a_client_keeps_the_date(agent, advance_day):
    client = run_dated_turns(agent())
    advance_day()
    client.add_user_message()
    client.run_turn()
    client.messages = [{"role": "system", "content": client.generate_text(100)}]
    run_dated_turns(client)
    advance_day()
    assert count_idle_tokens(client) == 0


def test_a_weekend_is_predicted_day_by_day_and_a_holiday_is_not(agent, advance_day):
    client, work = run_dated_turns(agent()), []
    for _ in range(5):
        advance_day()
        work.append(count_idle_tokens(client) > 400)
    assert work == [True, True, True, False, False]
    assert len(client.harness.store.memory.trees) <= 3


def test_a_date_rollover_is_warm_after_a_restart(agent, advance_day):
    client = run_dated_turns(agent(store=""))
    advance_day()
    client.harness.restart_engine()
    client.harness.engine.idle_scheduler.tokenizer = client.tokenizer_proxy.tokenizer._tokenizer
    client.drain_idle_work()
    set_date_line(client)
    client.add_user_message()
    assert count_prefilled_tokens(client.run_verified_turn()) <= 30


def test_a_restart_on_the_same_day_prefills_nothing(agent):
    client = run_dated_turns(agent(store=""))
    client.harness.restart_engine()
    client.harness.engine.idle_scheduler.tokenizer = client.tokenizer_proxy.tokenizer._tokenizer
    assert count_idle_tokens(client) == 0


def test_a_template_that_prints_the_date(agent, model, zone):
    template = "{{ strftime_now('%d %b %Y') }}\n" + (model / "chat_template.jinja").read_text()
    zone("WEST12")
    client = agent(template, config="[stability]\nappend_only = true")
    for _ in range(2):
        client.add_user_message(tokens=200)
        client.run_turn()
    zone("EAST-12")
    assert count_idle_tokens(client) > 400
    client.add_user_message()
    assert count_prefilled_tokens(client.run_turn()) <= 30


@pytest.mark.parametrize(
    "options",
    [
        {"config": "[stability]\nappend_only = true"},
        {"config": '[stability]\npin_lines = ["^Today"]'},
        {"store": 'memory_limit = "400KB"\ndisk_limit = "400KB"'},
    ],
)
def test_no_prediction_where_it_would_be_wasted(agent, advance_day, options):
    client = run_dated_turns(agent(**options))
    advance_day()
    assert count_idle_tokens(client) == 0


def test_a_date_rollover_waits_for_mains_power(agent, advance_day, monkeypatch):
    client, battery = run_dated_turns(agent()), SimpleNamespace(power_plugged=False)
    monkeypatch.setattr(psutil, "sensors_battery", lambda: battery)
    monkeypatch.setattr(power, "POLL_SECONDS", 1e-6)
    advance_day()
    assert count_idle_tokens(client) == 0
    assert client.harness.engine.idle_scheduler.progress.pause_reason == "on battery"
    battery.power_plugged = True
    assert count_idle_tokens(client) > 400
