"""Calls a third-party hook on copies of its arguments, and accepts only valid results."""

import copy
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from contextvars import ContextVar
from typing import Annotated, Any, Literal, NotRequired

from pydantic import ConfigDict, Field, JsonValue, StrictBool, TypeAdapter, ValidationError
from typing_extensions import TypedDict  # pydantic needs this one before Python 3.12

from qmlx_plugins.support.errors import PluginError
from qmlx_plugins.types import Cold, Entry, Guess, Mark, Request, Turn

Hook = Callable[..., object]
Renderer = Callable[[Request], object]
Object = dict[str, JsonValue]
_Text = TypedDict("_Text", {"type": Literal["text"], "text": str})  # noqa: UP013
_Media = TypedDict("_Media", {"type": Annotated[str, Field(pattern="image|video|audio|file")]})  # noqa: UP013
_Call = TypedDict("_Call", {"function": Object})  # noqa: UP013


class _Message(TypedDict):
    role: str
    content: NotRequired[str | list[_Text | _Media] | None]
    tool_calls: NotRequired[list[_Call] | None]


class _Edits(TypedDict):
    messages: Annotated[list[_Message], Field(strict=True)]
    tools: list[Object] | None
    rendered_tools: list[Object] | None
    stop: Annotated[list[Annotated[str, Field(min_length=1)]], Field(strict=True)]
    template_arguments: Object
    system_in_place: StrictBool


class _Diagnosis(TypedDict):
    cause: str
    cold: Cold | None


def _create_adapter(annotation: Any) -> TypeAdapter[Any]:
    return TypeAdapter(annotation | None, config=ConfigDict(revalidate_instances="always"))


EDITS_ADAPTER = _create_adapter(_Edits)
DIAGNOSIS_ADAPTER = _create_adapter(_Diagnosis)
JSON_ADAPTER = _create_adapter(list[Object])
RESULT_ADAPTERS = {
    "qmlx_plan_checkpoints": _create_adapter(list[Mark]),
    "qmlx_keep_interrupted": _create_adapter(StrictBool),
    "qmlx_allow_write": _create_adapter(StrictBool),
    "qmlx_predict_prompts": _create_adapter(list[Guess]),
}
_renderer: ContextVar[Renderer] = ContextVar("renderer", default=lambda request: None)


@contextmanager
def use_renderer(renderer: Renderer) -> Iterator[None]:
    """Within this context, discard any edit of a request that makes `renderer` raise."""
    token = _renderer.set(renderer)
    try:
        yield
    finally:
        _renderer.reset(token)


def call_hook(hook: str, function: Hook, *args: Any) -> object:
    """Call `function` on a copy of its argument, if it takes one, and return the valid result.

    Raises PluginError for an invalid result or edit.
    """
    if hook == "qmlx_rank_eviction":
        return _call_rank_hook(function, *args)
    drafts = copy.deepcopy(args)
    result = function(*drafts)
    if args and hook == "qmlx_prepare_request":
        _apply_edits(args[0], drafts[0], result)
    if args and hook == "qmlx_turn_started":
        _apply_diagnosis(args[0], drafts[0])
    if hook == "qmlx_lint_rules":
        return _validate_value(_create_adapter(list[Any]), result, "its answer")
    if hook in RESULT_ADAPTERS:
        return _validate_value(RESULT_ADAPTERS[hook], result, "its answer")
    return None


def _validate_value(adapter: TypeAdapter[Any], value: object, name: str) -> Any:
    try:
        return adapter.validate_python(value)
    except ValidationError as error:
        first_error = error.errors()[0]
        raise PluginError(
            f"{'.'.join(map(str, [name, *first_error['loc']]))}: {first_error['msg']}"
        ) from None


def _call_rank_hook(function: Hook, entries: list[Entry] | None = None) -> object:
    """Return `entries` in the order in which the hook returns their copies."""
    originals = {copy.copy(entry): entry for entry in entries or ()}
    result = function() if entries is None else function(list(originals))
    if result is None:
        return None
    if not (
        isinstance(result, list)
        and all(type(entry) is Entry and entry in originals for entry in result)
    ):
        raise PluginError(f"its {type(result).__name__} is not a list of the entries it was given")
    return [originals[entry] for entry in result]


def _apply_edits(request: Request, draft: Request, result: object) -> None:
    if result is not None and result is not draft:
        raise PluginError("it must edit the request in place, and return nothing")
    if draft == request:
        return
    if request.messages and not draft.messages:
        raise PluginError("it left no messages")
    # If the original request is invalid too, that is the client's error, which the host reports.
    for find_error in (_find_schema_error, _find_template_error):
        if (message := find_error(draft)) and not find_error(request):
            raise PluginError(message)
    for name in _Edits.__annotations__:
        setattr(request, name, getattr(draft, name))


def _find_schema_error(request: Request) -> str:
    try:
        _validate_value(EDITS_ADAPTER, vars(request), "request")
        _validate_value(JSON_ADAPTER, request.messages, "request.messages")
    except PluginError as error:
        return str(error)
    return ""


def _find_template_error(request: Request) -> str:
    try:
        if request.messages:
            _renderer.get()(request)
    except Exception as error:  # a template may raise anything
        return f"the chat template refuses its edit: {error}"
    return ""


def _apply_diagnosis(turn: Turn, draft: Turn) -> None:
    vars(turn).update(_validate_value(DIAGNOSIS_ADAPTER, vars(draft), "turn"))
