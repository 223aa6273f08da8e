"""Metal aborts the process when MLX is used from a second thread. Linux may not show it."""

import urllib.request

import pytest

from tests.support.helpers import SLOW_DECODE_DROP_IN, ScriptedChat, slow_down_replies, wait_until

SPY = """
import ctypes, pathlib, sys, threading
import mlx.core as mx

IMMUTABLE_TYPE_FLAG = 1 << 8
TYPE_FLAGS_OFFSET = 21 * ctypes.sizeof(ctypes.c_void_p)  # of PyTypeObject.tp_flags
recorded_calls = set()

def spy(name, function):
    def call(*args, **kwargs):
        caller = sys._getframe(1).f_code.co_filename
        key = threading.get_ident(), caller, name
        if "qmlx_plugins" in caller and key not in recorded_calls:
            recorded_calls.add(key)
            with pathlib.Path(__file__).with_name("calls").open("a") as out:
                print(threading.get_ident(), pathlib.Path(caller).name, name, file=out)
        return function(*args, **kwargs)
    return call

# The type is immutable on Python 3.15. sys.monitoring would see neither operators nor properties.
if mx.array.__flags__ & IMMUTABLE_TYPE_FLAG:
    flags = ctypes.c_ulong.from_address(id(mx.array) + TYPE_FLAGS_OFFSET)
    assert flags.value == mx.array.__flags__, "tp_flags is not at TYPE_FLAGS_OFFSET"
    flags.value &= ~IMMUTABLE_TYPE_FLAG

for name in ("eval", "async_eval", "zeros", "contiguous", "concatenate", "clear_cache"):
    setattr(mx, name, spy(name, getattr(mx, name)))
for name, member in list(vars(mx.array).items()):
    if isinstance(member, property):
        setattr(mx.array, name, property(spy(name, member.fget)))
    elif type(member).__name__ == "nb_method" and name != "__init__":
        setattr(mx.array, name, spy(name, member))
"""


@pytest.mark.every_python
@pytest.mark.every_lane
def test_mlx_is_called_from_one_thread(start_server, tmp_path):
    (tmp_path / "spy.py").write_text(SPY + SLOW_DECODE_DROP_IN)
    server = start_server(config='[hooks]\npaths = ["spy.py"]', store='memory_limit = "900kB"')
    chats = [ScriptedChat(server, seed=seed) for seed in range(3)]
    for options in ({}, {"seed": 1}):
        for chat in chats:
            chat.ask_question(**options)
    server.stream_chat(
        chats[0].add_user_message(), top_k=5, presence_penalty=1.0, temperature=0.5, max_tokens=2
    )
    with slow_down_replies(tmp_path):
        server.stream_chat(chats[0].add_user_message(), disconnect_after=2)
        wait_until(lambda: "tier=disk" in server.log and " interrupted" in server.log)
    urllib.request.urlopen(f"{server.url}/qmlx/metrics").close()
    server.stop()
    calls = [line.split() for line in (tmp_path / "calls").read_text().splitlines()]
    assert {"layers.py", "model.py"} <= {file for _, file, _ in calls}
    assert {"eval", "__getitem__", "shape"} <= {name for _, _, name in calls}
    assert len({thread for thread, _, _ in calls}) == 1, calls
