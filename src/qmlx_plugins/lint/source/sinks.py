"""Finds the sinks: expressions whose value becomes a system prompt or a tool definition."""

import re
from collections.abc import Iterator
from enum import StrEnum
from functools import lru_cache

from qmlx_plugins.lint import rules
from qmlx_plugins.lint.source.origins import CONTENT, Origin
from qmlx_plugins.lint.source.scopes import APPEND_METHOD, Scope, attach_to_block, get_scope
from qmlx_plugins.lint.source.tree import Kind, Node, get_dotted_name, get_literal
from qmlx_plugins.support.text import split_words


class Sink(StrEnum):
    SYSTEM = "a system prompt"
    MAYBE_SYSTEM = "what may be a system prompt"
    TOOLS = "the tool list"
    MAYBE_TOOLS = "what may be the tool list"
    DESCRIPTION = "a tool's description"
    SCHEMA = "a schema"


SINK_HINT = re.compile(
    rb"""s(?:ys(?:tem)?_?(?:prompt|instr|msg|message|content)|ystem\s*["'`=:,.(}\]])"""
    rb"""|developer(?:_?(?:prompt|instr|msg|message|content)|["'`])|\.system\b|instruction[s=]"""
    rb"""|dynamic_prompt|tools["']?\]?\s*[=:,}(]|required["']:|enum["']:|assistant["']"""
    rb"""|messages\[0|history\[0|input_?schema|parameters["']?[=:]"""
    rb"""|tool(?:_?(?:def|spec|schema|decl)|>)|\[\]\*?[\w.]*tool| description\(|functionde"""
)
"""A function is searched for sinks only if its lower-case text matches this."""

_SYSTEM_NAME = re.compile(
    r"\b((system|sys|developer) (prompts?|instructions?|messages?|msg|content)"
    r"|custom instructions)( (for|with|from) .*)?"
    r"( (template|text|parts|sections?|blocks?|lines|str|content|param|part|base|suffix|prefix"
    r"|builder|async))?$"
)
_TOOL_FIELDS = (
    "function",
    "functionDeclarations",
    "description",
    "parameters",
    "input_schema",
    "inputSchema",
    "name",
)
# A "system" message with any other field, such as `timestamp` or `title`, is a displayed notice.
_MESSAGE_FIELD = re.compile(
    r"(?i)role|parts|name|type|\*\*"
    r"|.*(content|text|tool|function|cache|provider|reason|refusal|meta|image|file|token).*"
)
_MESSAGE_CLASS = re.compile(
    r"\b(?:(?:New)?(System|User|Human|Assistant|AI|Tool)(?:Message|Content|PromptPart)\w*(?:\.from_\w+)?"
    r"|(?:Chat)?Message\.(?:from_)?(system|user|assistant))$"
)
_SCHEMA_FIELDS = ("parameters", "input_schema", "inputSchema", "args_schema")
_REQUEST_FIELDS = ("model", "messages", "input", "llm", "prompt")
_REQUEST = re.compile(r"(kwargs|params|payload|body|request|req|args)$", re.IGNORECASE)
_TOOL_LIST_NAME = re.compile(r"(^| )(tools|tool (def|definition|spec|schema|declaration)s)$")
_TOOL_LIST_TYPE = re.compile(
    r"(\[\]\*?|.*Vec<)(\w+(\.|::))*(\w*Tool(Def|Definition|Spec|Schema|Param)?"
    r"|Function(Definition|Declaration))\b.*"
)
_ROLE_CONSTANT = re.compile(r"(?:.*Role|.*role_?|ROLE_|.*Type)?(\w+?)(?:Role)?")
_ROLES = ("system", "developer")


@lru_cache(maxsize=4096)
def _is_system_prompt_name(name: str) -> bool:
    return _SYSTEM_NAME.search(" ".join(split_words(name))) is not None


def get_message_role(node: Node) -> str | None:
    """Return the role of a message that is written as a record, a call or a pair."""
    if role := node.fields.get("role"):
        constant = _ROLE_CONSTANT.fullmatch(role.name)  # Role.SYSTEM or ChatRoleSystem
        is_constant = role.kind is Kind.FIELD or (
            role.kind is Kind.NAME and not role.name.islower()
        )
        return constant[1].lower() if constant and is_constant else get_literal(role)
    if node.kind is Kind.LIST and len(node.items) == 2:
        return get_literal(node.items[0])
    built = (
        _MESSAGE_CLASS.search(get_dotted_name(node.items[0])) if node.kind is Kind.CALL else None
    )
    return (built[1] or built[2]).lower() if built else None


def is_message(node: Node) -> bool:
    """Return whether `node` is a message. Its content is checked there and not traced further."""
    return get_message_role(node) in (*_ROLES, "user", "human", "assistant", "ai", "tool")


def find_sinks(scope: Scope) -> Iterator[tuple[Node, Sink]]:
    """Yield the expressions in `scope` that are sent before the history, with their sink type."""
    for function in scope.nodes[Kind.FUNCTION]:
        if sink := _classify_result(function, scope.node):
            yield from ((result, sink) for result in get_scope(function).results)
    for node in scope.nodes[Kind.ASSIGN] + scope.nodes[Kind.EXTEND]:
        target, value = node.items[0], node.items[-1]
        if _is_system_prompt_name(target.name) or _is_system_message_content(target):
            yield from [(value, Sink.SYSTEM)] if value.kind is not Kind.IMPORT else ()
        elif target.kind is Kind.FIELD and _REQUEST.search(get_dotted_name(target.items[0])):
            if node.kind is Kind.EXTEND and node.block.loops:  # the loop determines the order
                value = attach_to_block(
                    Node(Kind.LOOP, node.span, "", [target, node.block.loops[-1], value]), node
                )
            yield from _find_field_sinks({target.name: value}, is_request=True)
    for name in filter(_is_system_prompt_name, scope.bindings):  # those that a pattern unpacks
        values = (binding.value for binding in scope.bindings[name])
        yield from ((value, Sink.SYSTEM) for value in values if value.kind is Kind.FIELD)
    for node in scope.nodes[Kind.CALL] + scope.nodes[Kind.RECORD] + scope.nodes[Kind.LIST]:
        yield from _find_message_sinks(node)
        yield from _find_argument_sinks(node) if node.kind is Kind.CALL else ()
        yield from _find_field_sinks(node.fields, _is_request(node)) if node.fields else ()
        if node.block.loops and _is_tool_definition(node.fields):
            yield from ((result, Sink.MAYBE_TOOLS) for result in scope.results)


def _classify_result(function: Node, container: Node) -> Sink | None:
    """Classify what `function` returns from its signature, for callers that cannot be traced."""
    if _returns_system_prompt(function, container):
        return Sink.SYSTEM
    name = function.name.lower()
    if any(_TOOL_LIST_TYPE.fullmatch(result.name) for result in function.items):
        return Sink.MAYBE_TOOLS
    is_tool = any("Tool" in node.name for node in (container, *container.items))
    if is_tool and name in ("description", "instructions"):
        return Sink.DESCRIPTION if name == "description" else Sink.MAYBE_SYSTEM
    return None


def _returns_system_prompt(function: Node, container: Node) -> bool:
    decorators = {tag.rpartition(".")[2] for tag in function.tags}
    if decorators & {"system_prompt", "instructions", "dynamic_prompt"}:
        return True
    in_builder = container.kind is Kind.CLASS and _is_system_prompt_name(container.name)
    public = not function.name.startswith("_") and "user" not in split_words(function.name)
    return _is_system_prompt_name(function.name) or (in_builder and public)


def _find_message_sinks(node: Node) -> Iterator[tuple[Node, Sink]]:
    if get_message_role(node) in _ROLES and all(map(_MESSAGE_FIELD.fullmatch, node.fields)):
        contents = [node.fields[key] for key in CONTENT if key in node.fields]
        positional = [] if "role" in node.fields else node.items[1:2]
        yield from ((part, Sink.SYSTEM) for part in contents + positional)


def _find_argument_sinks(call: Node) -> Iterator[tuple[Node, Sink]]:
    callee, *positional = call.items
    owner = callee.items[0] if callee.items else callee
    is_append = callee.items and (APPEND_METHOD.fullmatch(callee.name) or callee.name == "splice")
    if is_append and _is_system_prompt_name(owner.name):
        yield from ((part, Sink.SYSTEM) for part in positional)
    elif is_append and owner.name == "system":
        yield from ((part, Sink.MAYBE_SYSTEM) for part in positional)
    elif callee.name.lower().replace("_", "") in ("bindtools", "withtools"):
        yield from ((part, Sink.TOOLS) for part in positional[:1])
    elif len(positional) > 1 and any(part.name.endswith("essages") for part in positional):
        for part in positional:  # provider.Chat(context, systemPrompt, messages, tools)
            name = part.name if part.kind in (Kind.NAME, Kind.FIELD) else ""
            if name == "system" or _TOOL_LIST_NAME.search(" ".join(split_words(name))):
                yield part, Sink.SYSTEM if name == "system" else Sink.TOOLS
    elif callee.name.endswith(("Agent", "_agent")) and "instruction" in call.fields:
        yield call.fields["instruction"], Sink.SYSTEM


def _find_field_sinks(fields: dict[str, Node], is_request: bool) -> Iterator[tuple[Node, Sink]]:
    for key, value in fields.items():
        if _is_system_prompt_name(key):
            yield value, Sink.SYSTEM
        elif key in ("system", "instructions"):
            yield value, Sink.SYSTEM if is_request else Sink.MAYBE_SYSTEM
        elif key == "tools" and is_request:
            yield value, Sink.TOOLS
        elif key == "description" and _is_tool_definition(fields):
            yield value, Sink.DESCRIPTION
        elif key in ("required", "enum") and not fields.keys().isdisjoint(("type", "properties")):
            yield value, Sink.SCHEMA


def _is_tool_definition(fields: dict[str, Node]) -> bool:
    return "description" in fields and not fields.keys().isdisjoint(_SCHEMA_FIELDS)


def _is_system_message_content(target: Node) -> bool:
    """Match a target such as `messages[0]["content"]` or `system_message.content`."""
    if target.kind is not Kind.FIELD or target.name != "content":
        return False
    owner = target.items[0]
    if owner.kind is not Kind.INDEX:
        return _is_system_prompt_name(owner.name)
    return get_literal(owner.items[1]) == "0" and owner.items[0].name in ("messages", "history")


def is_sent(origin: Origin, prompt: Node, sink: Sink) -> bool:
    """Return whether `origin` reaches the model, rather than a field that is not sent."""
    kind, fields = origin.kind, origin.fields
    rule = kind and kind.rule
    if sink is Sink.SCHEMA:
        return rule is rules.UNORDERED and not fields
    if sink is Sink.MAYBE_TOOLS:  # a Go function may return further results after the list
        return rule is rules.UNORDERED and origin.path in ((), ("#0",))
    if sink is Sink.TOOLS:
        return rule is not rules.RETRIEVED and all(key in _TOOL_FIELDS for key in fields[:1])
    is_uncertain_clock = rule in (rules.CLOCK, rules.DATE) and not (kind and kind.is_certain)
    if is_uncertain_clock and origin.site and not (origin.runs_once or _mentions_time(origin.site)):
        return False  # a timestamp in a stored object, whose other fields became the text
    direct = rule is not rules.UNORDERED and origin.node.block.scope is prompt.block.scope
    return all(key in CONTENT for key in fields) and (direct or origin.site is not None)


def _mentions_time(node: Node) -> bool:
    """Return whether the source line on which `node` starts has a word for a date or time."""
    data, (start, end) = node.block.scope.module.data, node.span
    line = data[data.rfind(b"\n", 0, start) + 1 : end]
    return re.search(rb"(?i)now|day|date|time", line) is not None


def _is_request(node: Node) -> bool:
    if any(key in _REQUEST_FIELDS or _is_system_prompt_name(key) for key in node.fields):
        return True
    callee = get_dotted_name(node.items[0]) if node.kind is Kind.CALL else ""
    named = {"name", "instructions"} <= node.fields.keys()
    return named or callee.endswith(("Agent", "_agent", ".create", ".chat", "Request"))
