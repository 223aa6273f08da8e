"""Renders a model's chat template in a sandbox, with the filters that servers provide."""

import json
import signal
import threading
from collections.abc import Iterator
from contextlib import contextmanager
from datetime import datetime
from typing import Any, ClassVar, NoReturn

from jinja2 import TemplateError, TemplateSyntaxError, nodes
from jinja2.exceptions import SecurityError
from jinja2.ext import Extension
from jinja2.parser import Parser
from jinja2.runtime import Context
from jinja2.sandbox import ImmutableSandboxedEnvironment

from qmlx_plugins.support.errors import InputError

RENDER_TIMEOUT_SECONDS = 5.0
FIXED_TIME = datetime(2030, 1, 15, 10, 20, 30)
_MAX_PRODUCT = 1_000_000


class TemplateRenderError(InputError):
    """The template cannot render these messages, though it may render others."""


class _Generation(Extension):
    """`{% generation %}` marks replies for training and changes no output."""

    tags: ClassVar[set[str]] = {"generation"}  # type: ignore[misc]

    def parse(self, parser: Parser) -> list[nodes.Node]:
        next(parser.stream)
        return parser.parse_statements(("name:endgeneration",), drop_needle=True)


class _Sandbox(ImmutableSandboxedEnvironment):
    """A sandbox that also rejects large products, which the timeout cannot interrupt."""

    intercepted_binops = frozenset({"*", "**"})

    def call_binop(self, context: Context, operator: str, left: Any, right: Any) -> Any:
        sizes = [len(v) if isinstance(v, str | list | tuple) else abs(v) for v in (left, right)]
        if sizes[0] * sizes[1] > _MAX_PRODUCT or (operator == "**" and sizes[1] > 64):
            raise SecurityError(f"the result of `{operator}` is too large")
        return super().call_binop(context, operator, left, right)


def _to_json(value: Any, ensure_ascii: bool = False, **options: Any) -> str:
    return json.dumps(value, ensure_ascii=ensure_ascii, **options)


def _raise_exception(message: str) -> NoReturn:
    raise TemplateError(message)


def _raise_timeout(*_: object) -> NoReturn:
    raise SecurityError(f"rendering took more than {RENDER_TIMEOUT_SECONDS:g} s")


@contextmanager
def _enforce_timeout() -> Iterator[None]:
    if threading.current_thread() is not threading.main_thread():
        yield
        return
    previous = signal.signal(signal.SIGVTALRM, _raise_timeout)
    signal.setitimer(signal.ITIMER_VIRTUAL, RENDER_TIMEOUT_SECONDS)
    try:
        yield
    finally:
        signal.setitimer(signal.ITIMER_VIRTUAL, 0)
        signal.signal(signal.SIGVTALRM, previous)


class ChatTemplate:
    def __init__(self, text: str, special_tokens: dict[str, str] | None = None) -> None:
        self.text = text
        sandbox = _Sandbox(
            trim_blocks=True,
            lstrip_blocks=True,
            extensions=["jinja2.ext.loopcontrols", _Generation],
        )
        sandbox.filters["tojson"] = _to_json
        sandbox.globals.update(bos_token="", eos_token="", raise_exception=_raise_exception)
        sandbox.globals.update(special_tokens or {})
        try:
            self._template = sandbox.from_string(text)
        except TemplateSyntaxError as error:
            raise InputError(f"not a valid chat template: line {error.lineno}: {error}") from error

    def render(self, request: dict[str, Any], now: datetime = FIXED_TIME, **options: Any) -> str:
        """Render `request` at the time `now`, without the generation prompt."""
        variables = {"add_generation_prompt": False, "strftime_now": now.strftime, **options}
        try:
            with _enforce_timeout():
                return self._template.render(variables | request)
        except SecurityError as error:
            raise InputError(f"the sandbox stopped the chat template: {error}") from error
        except Exception as error:  # a template can raise anything that Python can
            raise TemplateRenderError(f"the chat template refused the request: {error}") from error
