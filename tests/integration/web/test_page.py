"""The live page in a real browser, against one real server."""

import os
import re
import shutil
import signal

import pytest

from qmlx_plugins.web.history import MAX_RECENT_TURNS
from tests.support.commands import read_secret, run_command
from tests.support.helpers import ScriptedChat
from tests.support.servers import ServerError

expect = pytest.importorskip("playwright.sync_api").expect
expect.set_options(timeout=30_000)

BROWSERS = (
    *("chromium", "chromium-browser", "google-chrome"),
    "/Applications/Google Chrome.app/Contents/MacOS/Google Chrome",
    "/Applications/Chromium.app/Contents/MacOS/Chromium",
)
QUIET = "--disable-background-networking --disable-component-update --disable-sync --no-first-run"
MARKUP = "<img src=x onerror=alert(1)><script>alert(2)</script> [red] \x1b[2J"
BROKEN_WORDS = """() => {
  const walker = document.createTreeWalker(document.querySelector("table"), NodeFilter.SHOW_TEXT);
  const range = new Range(), broken = [];
  while (walker.nextNode()) for (const word of walker.currentNode.data.matchAll(/[\\w,.]+/g)) {
    range.setStart(walker.currentNode, word.index);
    range.setEnd(walker.currentNode, word.index + word[0].length);
    if (range.getClientRects().length > 1) broken.push(word[0]);
  }
  return broken;
}"""


def shorten_poll_interval(route):
    response = route.fetch()
    route.fulfill(response=response, body=re.sub(r"(?<=POLL_MS = )\d+", "300", response.text()))


@pytest.fixture
def page():
    from playwright.sync_api import sync_playwright

    program = next(filter(None, map(shutil.which, BROWSERS)), None)
    if program is None:
        (pytest.fail if os.environ.get("CI") else pytest.skip)(
            "Chromium or Chrome is not installed"
        )
    with sync_playwright() as playwright:
        browser = playwright.chromium.launch(executable_path=program, args=QUIET.split())
        page = browser.new_page(permissions=["clipboard-read", "clipboard-write"])
        page.route("**/page.js", shorten_poll_interval)
        yield page
        browser.close()


def send_with_request_id(chat, number):
    rules = chat.messages[0]["content"].removeprefix(f"{MARKUP} request_id: {number - 1}\n")
    chat.messages[0]["content"] = f"{MARKUP} request_id: {number}\n{rules}"
    return chat.ask_question()


def check_a_cold_turn(page, server, config_file):
    chat, rows = ScriptedChat(server, system=1100), page.locator("tbody")
    send_with_request_id(chat, 1)
    chat.ask_question(300)
    reply = send_with_request_id(chat, 2)
    expect(rows).to_have_count(4)
    expect(rows.first).to_contain_text("QL301")
    cached, prefilled = (part.bounding_box()["width"] for part in rows.first.locator("i").all())
    assert cached / (cached + prefilled) == pytest.approx(
        reply.cached_tokens / reply.prompt_tokens, abs=0.01
    )
    expect(page.locator("#causes")).to_contain_text("the page address that qmlx-plugins status")
    assert "request_id: 2" not in page.content()

    page.goto(f"{server.url}/qmlx/#{read_secret(server)}")
    expect(page.locator("ins")).to_have_text(f"{MARKUP} request_id: 2")
    assert page.locator("main img, main script").count() == 0
    assert "+ " + MARKUP.replace("\x1b", "\\x1b") in run_command(server.home, "why").stdout
    expect(page.locator("#causes")).to_contain_text(f"under [stability] in {config_file}")
    page.get_by_role("button", name="Copy").first.click()
    expect(page.get_by_role("button", name="Copied")).to_be_visible()
    assert page.evaluate("navigator.clipboard.readText()") == page.inner_text("#causes code")
    expect(page.locator("#causes")).to_contain_text("Append-only would have saved about")


def check_scroll_and_selection_are_preserved(page, server):
    def send_short_turns(count):
        for _ in range(count):
            server.stream_chat([{"role": "user", "content": "Hello."}], max_tokens=1, tools=None)

    rows = page.locator("tbody")
    send_short_turns(MAX_RECENT_TURNS)
    expect(rows.first.get_by_role("rowheader")).to_contain_text(f"{MAX_RECENT_TURNS + 4} ")
    expect(page.locator("ins")).to_contain_text("request_id: 2")  # its turn has left the table
    row = rows.nth(10).element_handle()
    row.evaluate("row => row.scrollIntoView()")
    top = row.bounding_box()["y"]
    send_short_turns(2)
    expect(rows.first.get_by_role("rowheader")).to_contain_text(f"{MAX_RECENT_TURNS + 6} ")
    assert row.bounding_box()["y"] == pytest.approx(top, abs=1)

    row.evaluate("row => getSelection().selectAllChildren(row)")
    selected, tile = page.evaluate("String(getSelection())"), page.inner_text("#cached")
    send_short_turns(1)
    expect(page.locator("#cached")).not_to_have_text(tile, use_inner_text=True)
    assert page.evaluate("String(getSelection())") == selected != ""
    expect(page.locator("#paused")).to_be_visible()
    page.evaluate("getSelection().removeAllRanges()")
    expect(page.locator("#paused")).to_be_hidden()


def wait_for_polls(page, poll_count=3):
    for _ in range(poll_count):
        with page.expect_response("**/qmlx/status"):
            pass


def check_a_second_suggested_setting(page, server, config_file):
    """Pasting the last suggestion in place of the first applies both."""
    chat, original_config = ScriptedChat(server, system=1100, seed=7), config_file.read_text()
    rules = chat.messages[0]["content"]
    for session_id in (4711, 4712):
        chat.messages[0]["content"] = f"\u202eabc session_id: {session_id}, to quote\n{rules}"
        chat.ask_question()
    causes = page.locator("#causes li")
    expect(causes).to_have_count(2)
    expect(page.locator("ins", has_text="session_id")).to_have_text(
        "\\u202eabc session_id: 4712, to quote"
    )
    assert "\u202e" not in page.content()
    expect(causes.last).to_contain_text("replacing any other")
    assert "`" not in page.inner_text("#causes")
    causes.last.get_by_role("button", name="Copy").first.click()
    expect(causes.last.get_by_role("button", name="Copied")).to_be_visible()
    setting = page.evaluate("navigator.clipboard.readText()")

    config_file.write_text(f"{original_config}[stability]\n{setting}\n{setting}\n")
    expect(page.locator("#problems")).to_contain_text("so merge the two. Correct the file")
    config_file.write_text(f"{original_config}[stability]\n{setting}\n")
    expect(page.get_by_text("Now in force")).to_have_count(2)
    config_file.write_text(f"hooks.disabled = ['stability']\n{config_file.read_text()}")
    expect(causes.first).to_contain_text("no effect until the stability plugin is enabled")
    expect(page.get_by_text("Now in force")).to_have_count(0)
    config_file.write_text(original_config)


def check_rows_of_an_unchanging_report(page):
    """Equal problems keep one row each, and progress advances while no chunk ends."""

    def add_rows(route):
        status = route.fetch().json()
        status["state"]["problems"] = ["The same text."] * 2
        counts = {"cached_tokens": 0, "read_tokens": 2048, "prompt_tokens": 8192}
        status["active"] = [
            {"title": "Turn", "doing": "", "cause": "", "seconds_left": 60, **counts}
        ]
        transform = {"id": "1", "client": "pi", "description": "a summary", "retired": True}
        status["ahead"]["transforms"] = [{"hits": 2, "misses": 3, "idle_tokens": 9, **transform}]
        status["scheduler"]["refused_predictions"] = {"no memory": 4}
        status["bypasses"] = [{"reason": "quantised KV", "count": 5}]
        part = {"seconds": 11, "summary": "Waited behind another request."}
        status["waits"] = [
            {"uid": 7, "client": "pi", "seconds": 12, "first_token_seconds": 12, "parts": [part]}
        ]
        route.fulfill(json=status)

    page.route("**/qmlx/status", add_rows)
    estimate = page.locator("#now .estimated")
    expect(estimate).to_be_visible()
    width = estimate.bounding_box()["width"]
    wait_for_polls(page)
    assert estimate.bounding_box()["width"] > width
    assert page.locator("#problems li").count() == 2
    expect(page.locator("#transforms")).to_contain_text("pi: a summary; hits 2, misses 3")
    expect(page.locator("#ahead")).to_contain_text("4 refused: no memory")
    expect(page.locator("#cached")).to_contain_text("5 bypassed: quantised KV")
    expect(page.locator("#waits")).to_contain_text(
        "pi waited 12 s for its first token in turn 7.11 s: Waited"
    )
    expect(page.locator("#today")).to_contain_text("lost (prompt")
    page.unroute("**/qmlx/status")
    expect(page.locator("#problems li")).to_have_count(0)


def check_errors(page, server, config_file, host):
    with pytest.raises(ServerError):
        server.stream_chat([{"role": "narrator", "content": "Once."}])
    expect(page.locator("#refusals")).to_contain_text("narrator")
    assert '{"' not in page.inner_text("#refusals")
    if host == "mlx-lm":  # Rapid-MLX has no logit_bias, which makes this reply endless
        server.stream_chat(
            [{"role": "user", "content": "Go on."}],
            disconnect_after=1,
            max_tokens=5000,
            logit_bias={"300": 100},
        )
        expect(page.locator("tbody").first).to_contain_text("tokens of its reply")
    config_file.write_text(f"hooks.enabled = []\n{config_file.read_text()}")
    expect(page.locator("#state")).to_have_text("Not caching")
    expect(page.locator("#problems")).to_contain_text(f"under [hooks] in {config_file}")
    if host != "mlx-lm":  # only that host loads the model that a request names
        return
    (config_file.parent / "config.json").write_text("{}")  # a model with no weights
    with pytest.raises(ServerError):
        server.stream_chat([{"role": "user", "content": "Hello."}], model=str(config_file.parent))
    expect(page.locator("#state")).to_have_text("The model did not load")


@pytest.mark.every_host
@pytest.mark.long("text")
def test_the_page_shows_what_happens(start_server, page, config_file, host):
    server, requested_urls, browser_errors = start_server(), [], []
    page.on("request", lambda request: requested_urls.append(request.url))
    for event in ("dialog", "pageerror", "console"):
        page.on(event, lambda error: browser_errors.append(error))
    page.goto(f"{server.url}/qmlx")
    expect(page.locator("#state")).to_have_text("Live, cache on")
    expect(page.locator("#host")).to_contain_text(server.model)
    expect(page.get_by_role("columnheader")).to_have_text(
        ["Turn", "Cached", "Prefilled", "First token"]
    )
    check_a_cold_turn(page, server, config_file)

    page.set_viewport_size({"width": 360, "height": 640})
    assert page.evaluate(BROKEN_WORDS) == []
    assert page.evaluate("document.documentElement.scrollWidth") == 360
    check_scroll_and_selection_are_preserved(page, server)
    check_a_second_suggested_setting(page, server, config_file)
    check_rows_of_an_unchanging_report(page)
    check_errors(page, server, config_file, host)

    light = page.evaluate("getComputedStyle(document.body).backgroundColor")
    page.emulate_media(color_scheme="dark")
    expect(page.locator("body")).not_to_have_css("background-color", light)
    assert all(url.startswith(f"{server.url}/qmlx") for url in requested_urls)
    assert not any(read_secret(server) in url.partition("#")[0] for url in requested_urls)
    assert not browser_errors
    server.stop(signal.SIGKILL)
    expect(page.locator("#state")).to_have_text("No answer from the server")
