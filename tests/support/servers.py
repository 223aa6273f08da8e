"""The hosts' commands, and a subclass of `check`'s ServerProcess with shorthands for tests."""

import os
import sys
import tempfile
from collections.abc import Mapping, Sequence
from contextlib import ExitStack, closing
from enum import StrEnum
from itertools import islice
from pathlib import Path
from typing import Any

from qmlx_plugins.check.process import ServerError, ServerProcess
from qmlx_plugins.check.reply import Json
from qmlx_plugins.check.reply import Reply as PlainReply
from qmlx_plugins.hosts.registry import HOSTS

__all__ = ["MLX_LM", "RAPID_MLX", "Host", "Reply", "Server", "ServerError", "build_patched_command"]

MLX_LM = HOSTS["mlx-lm"].serve_command
RAPID_MLX = (*HOSTS["rapid-mlx"].serve_command, "--text-only", "--pflash", "off")


class Host(StrEnum):
    MLX_LM = "mlx-lm"
    RAPID_MLX = "rapid-mlx"

    @property
    def command(self) -> Sequence[str]:
        return MLX_LM if self is Host.MLX_LM else RAPID_MLX

    @property
    def no_cache_flags(self) -> Sequence[str]:
        """The flags that turn its prompt cache off."""
        return ("--prompt-cache-size", "0") if self is Host.MLX_LM else ("--disable-prefix-cache",)


def build_patched_command(command: Sequence[str], config: Path | None = None) -> list[str]:
    """Prefix `command` with `qmlx-plugins run`. By default the store is in the server's home."""
    return ["qmlx-plugins", "run", *(["--config", str(config)] if config else []), *command]


class Reply(PlainReply):
    def measure_drift(self, other: PlainReply) -> float:
        """The largest difference between two equally long replies' top log-probabilities."""
        if not self.top_logprobs or len(self.top_logprobs) != len(other.top_logprobs):
            raise ValueError(
                f"log-probabilities for {len(self.top_logprobs)} and {len(other.top_logprobs)} "
                "tokens"
            )
        logprobs, other_logprobs = (
            [value for step in reply.top_logprobs for value in sorted(step.values())]
            for reply in (self, other)
        )
        return max(abs(a - b) for a, b in zip(logprobs, other_logprobs, strict=True))


class Server(ServerProcess):
    """Looks its program up next to `python` first. By default, `home` is a temporary directory."""

    reply_type = Reply

    def __init__(
        self,
        command: Sequence[str],
        model: str | Path,
        *,
        home: Path | None = None,
        python: str | Path = sys.executable,
        env: Mapping[str, str] | None = None,
        timeout: float = 300,
    ) -> None:
        self._cleanup = ExitStack()
        home_directory = home or self._cleanup.enter_context(
            tempfile.TemporaryDirectory(prefix="qmlx-")
        )
        is_rapid_mlx = any(Path(argument).name == RAPID_MLX[0] for argument in command)
        path = os.pathsep.join([str(Path(python).absolute().parent), *os.get_exec_path()])
        host = HOSTS[Host.RAPID_MLX if is_rapid_mlx else Host.MLX_LM]
        env = {"PATH": path, **(env or {})}
        super().__init__(host, command, model, Path(home_directory), env=env, timeout=timeout)
        self.cwd = self.home

    def __exit__(self, *_: object) -> None:
        with self._cleanup:
            super().__exit__()

    @property
    def url(self) -> str:
        return f"http://127.0.0.1:{self.port}"

    def stream_reply(self, body: Json, *, disconnect_after: int = 0) -> PlainReply:
        """Stream a reply. If `disconnect_after` is set, disconnect after that many text chunks."""
        with closing(self.iterate_reply(body)) as replies:
            return list(islice(replies, disconnect_after or None))[-1]

    def _build_ping_body(self) -> Json:
        return self.build_body([{"role": "user", "content": "ping"}], max_tokens=1)

    def stream_chat(
        self, messages: Sequence[Json], *, disconnect_after: int = 0, **extra: Any
    ) -> PlainReply:
        return self.stream_reply(
            self.build_body(messages, **extra), disconnect_after=disconnect_after
        )

    def complete_chat(
        self, messages: Sequence[Json], *, max_tokens: int = 6, **extra: Any
    ) -> PlainReply:
        return self.request_logprobs(self.build_body(messages, **extra), max_tokens=max_tokens)
