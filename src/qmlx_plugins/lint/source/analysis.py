"""Runs the data-flow analysis over source files, and converts its results to findings."""

from collections.abc import Iterator, Sequence

from qmlx_plugins.chat.rules import Cadence
from qmlx_plugins.lint import rules, volatility
from qmlx_plugins.lint.findings import Finding
from qmlx_plugins.lint.source import sinks
from qmlx_plugins.lint.source.data_flow import DataFlow
from qmlx_plugins.lint.source.origins import Origin
from qmlx_plugins.lint.source.project import Project
from qmlx_plugins.lint.source.scopes import Module, Scope
from qmlx_plugins.lint.source.sinks import Sink
from qmlx_plugins.lint.source.streaming import find_unsaved_replies
from qmlx_plugins.lint.source.tree import Kind, Node, Span
from qmlx_plugins.lint.source_text import PromptSegment, ScanResult, Source


def read_sources(files: Sequence[tuple[Source, str, bool]]) -> Iterator[tuple[Source, ScanResult]]:
    """Analyse `files` together. Each is a source, its kind, and whether the user named it."""
    scans = {Module(source, language): ScanResult() for source, language, _ in files}
    for module, (*_, is_named) in zip(scans, files, strict=True):
        if is_named:
            _ = module.top  # parsed even if it holds no prompt, so that a broken file is reported
    for name in {module.language.name for module in scans}:
        _analyse_modules({m: r for m, r in scans.items() if m.language.name == name})
    for module, scan in scans.items():
        if scan.findings and "qmlx-lint:" in module.source.text:
            kinds = Kind.LITERAL, Kind.TEXT
            strings = (n for scope in module.scopes.values() for k in kinds for n in scope.nodes[k])
            scan.strings = [module.to_character_span(node.span) for node in strings]
        scan.strings += [segment.span for segment in scan.segments]
        scan.error = module.error
        yield module.source, scan


def _analyse_modules(scans: dict[Module, ScanResult]) -> None:
    project = Project(list(scans))
    flow, reached = DataFlow(project), []
    for module, scan in scans.items():
        for scope in _find_candidate_scopes(module):
            scan.findings += _check_streaming_loops(scope)
            for node, sink in sinks.find_sinks(scope):
                scan.segments += _extract_segments(node) if sink is Sink.SYSTEM else ()
                reached += [
                    (o, _create_finding(o, node, sink))
                    for o in _find_reported_origins(flow, node, sink)
                ]
            if project.memo.budget <= 0:
                module.error = "the analysis reached its query limit; check a smaller directory"
    for module, finding in _deduplicate_findings(reached):
        scans[module].findings.append(finding)


def _deduplicate_findings(
    reached: list[tuple[Origin, Finding]],
) -> Iterator[tuple[Module, Finding]]:
    """Keep the highest-ranked finding for each location, and for each collection."""
    seen: set[tuple[Module, Span]] = set()
    reached.sort(key=lambda pair: _rank_finding(*pair))
    for origin, finding in reached:
        site = origin.site or origin.node
        is_collection = finding.rule in (rules.RETRIEVED, rules.UNORDERED)
        locations = {
            (n.block.scope.module, n.span) for n in (site, origin.node if is_collection else site)
        }
        if seen.isdisjoint(locations):
            yield site.block.scope.module, finding
        seen |= locations


def _rank_finding(origin: Origin, finding: Finding) -> tuple[bool, bool, int, bool, int]:
    """A listing outranks its own order, since sorting it would not make it stable."""
    is_order = finding.rule is rules.UNORDERED
    is_uncertain, severity = "what may be" in finding.message, finding.rule.severity.rank
    return origin.is_inferred, is_order, severity, is_uncertain, len(finding.message)


def _find_candidate_scopes(module: Module) -> Iterator[Scope]:
    hints = [
        match.start() for match in sinks.SINK_HINT.finditer(module.source.text.encode().lower())
    ]
    return module.top.find_scopes_at(hints) if hints else iter(())


def _find_reported_origins(flow: DataFlow, node: Node, sink: Sink) -> list[Origin]:
    """Return the origins that reach `sink`. Sets in one list count once, as one sort fixes all."""
    origins = flow.trace_sink(node, is_text=sink not in (Sink.TOOLS, Sink.MAYBE_TOOLS, Sink.SCHEMA))
    sent_origins = [origin for origin in origins if sinks.is_sent(origin, node, sink)]
    if (
        sent_origins
        and sink is Sink.MAYBE_TOOLS
        and flow.is_sorted_by_callers(node.block.scope.node)
    ):
        return []
    orders = [o for o in sent_origins if o.kind and o.kind.rule is rules.UNORDERED and not o.site]
    orders = [origin for origin in orders if origin.kind != volatility.MAP_ORDER]
    return [origin for origin in sent_origins if origin not in orders[1:]]


def _check_streaming_loops(scope: Scope) -> Iterator[Finding]:
    for loop, exit_description in find_unsaved_replies(scope):
        message = f"This streaming loop can be left by {exit_description} without saving the reply"
        span = scope.module.to_character_span(loop)
        yield scope.module.source.create_finding(
            rules.UNSAVED_REPLY, span, message, Cadence.SOMETIMES
        )


def _extract_segments(node: Node) -> Iterator[PromptSegment]:
    """Yield the string literals that are direct parts of the system prompt `node`."""
    for part in node.items if node.kind is Kind.TEXT else [node]:
        if part.kind is Kind.LITERAL and part.name:
            yield PromptSegment(
                part.name, "system", part.block.scope.module.to_character_span(part.span)
            )


def _create_finding(origin: Origin, prompt: Node, sink: Sink) -> Finding:
    assert origin.kind is not None
    site, kind = origin.site or origin.node, origin.kind
    rule, cadence = volatility.select_rule(kind, sink is not Sink.MAYBE_SYSTEM), kind.cadence
    if (
        origin.runs_once
        and not origin.is_inferred
        and kind.rule in (rules.CLOCK, rules.RANDOM, rules.DATE)
    ):
        rule, cadence = rules.START_VALUE, Cadence.START
    module: Module = site.block.scope.module
    sink_location = (
        _format_location(prompt, site) if prompt.block.scope is not site.block.scope else ""
    )
    origin_location = _format_location(origin.node, site)
    effect = volatility.describe_effect(kind)
    message = f"`{origin.name}`{origin_location} {effect} into {sink}{sink_location}"
    return module.source.create_finding(rule, module.to_character_span(site.span), message, cadence)


def _format_location(node: Node, site: Node) -> str:
    """Format the location of `node`, omitting the parts that it shares with `site`."""
    (path, line), (site_path, site_line) = _get_location(node), _get_location(site)
    return (
        f" ({path}:{line})" if path != site_path else f" (line {line})" if line != site_line else ""
    )


def _get_location(node: Node) -> tuple[str, int]:
    module: Module = node.block.scope.module
    return module.source.path, module.source.get_line_number(module.to_character_span(node.span)[0])
