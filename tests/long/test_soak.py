"""Sixteen clients with random disconnects, for ten minutes."""

import time
from concurrent.futures import ThreadPoolExecutor
from contextlib import closing
from statistics import median

import psutil

from tests.support.helpers import MAX_DRIFT, ScriptedChat

CLIENT_COUNT = 16
DURATION_SECONDS = 600
SAMPLE_INTERVAL = 10  # replies per comparison with a cold run, which is slow


def test_soak_has_no_drift_deadlock_or_memory_growth(start_server, cold_server):
    server = start_server(
        "--prefill-step-size", 128, store='memory_limit = "12MB"\ndisk_limit = "40MB"'
    )
    deadline, replies, rss_samples = time.monotonic() + DURATION_SECONDS, [], []

    def run_client(index):
        chat = ScriptedChat(server, system=120, seed=index % 4)  # some share a system prompt
        random = chat.random
        random.seed(index)
        while time.monotonic() < deadline:
            extra = {"seed": 1} if random.random() < 0.05 else {}
            if len(chat.messages) > 12:
                del chat.messages[random.choice([1, 3]) :]
            chat.add_user_message(random.choice([12, 60, 240]))
            action = random.random()
            if action < 0.2:
                with closing(server.send_request(server.build_body(chat.messages, **extra))):
                    time.sleep(random.random())
            elif action < 0.4:
                server.stream_chat(chat.messages, disconnect_after=random.randint(1, 10), **extra)
            replies.append(server.complete_chat(chat.messages, **extra))
            chat.request_reply(**extra)
            rss_samples.append(psutil.Process(server.process.pid).memory_info().rss)

    with ThreadPoolExecutor(CLIENT_COUNT) as pool:
        list(pool.map(run_client, range(CLIENT_COUNT)))
    drift = max(
        reply.measure_drift(cold_server.request_logprobs(reply.body))
        for reply in replies[::SAMPLE_INTERVAL]
    )
    quarter = len(rss_samples) // 4
    early, late = median(rss_samples[quarter : 2 * quarter]), median(rss_samples[-quarter:])
    print(
        f"\n{len(replies)} replies, drift {drift:.1e}, {early / 1e6:.0f} then {late / 1e6:.0f} MB"
    )
    assert drift < MAX_DRIFT
    assert late < 1.15 * early
    assert " ERROR " not in server.log
    assert all(" COLD " in line for line in server.log.splitlines() if " WARNING " in line)
