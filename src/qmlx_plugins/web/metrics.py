"""The Prometheus metrics. They are computed on each scrape, outside the host's registry."""

from collections.abc import Iterable, Iterator, Mapping
from dataclasses import dataclass
from typing import TYPE_CHECKING, get_args

from prometheus_client import generate_latest
from prometheus_client.core import (
    CounterMetricFamily,
    GaugeMetricFamily,
    Metric,
    SummaryMetricFamily,
)
from prometheus_client.registry import Collector

from qmlx_plugins.chat.dialects import Json
from qmlx_plugins.plugins.manager import Plugin
from qmlx_plugins.types import ColdKind, Outcome
from qmlx_plugins.web.history import Totals

if TYPE_CHECKING:
    from qmlx_plugins.engine.engine import Usage

CONTENT_TYPE = "text/plain; version=0.0.4; charset=utf-8"


@dataclass(eq=False)
class Metrics(Collector):
    totals: Totals
    usage: "Usage"
    plugins: list[Plugin]
    refused_predictions: Mapping[str, int]  # by reason
    transforms: list[Json]
    bypasses: list[Json]

    def render_text(self) -> bytes:
        return generate_latest(self)

    def collect(self) -> Iterator[Metric]:
        yield from self._collect_turn_metrics()
        yield from self._collect_speed_metrics()
        yield from self._collect_store_metrics()
        yield from self._collect_predictions()
        names = [plugin.name for plugin in self.plugins]
        errors = {
            name: sum(plugin.error_count for plugin in self.plugins if plugin.name == name)
            for name in names
        }
        yield _create_labeled_counter(
            "plugin", errors, "plugin_errors", "Exceptions raised by a plugin."
        )

    def _collect_turn_metrics(self) -> Iterator[Metric]:
        totals, kinds = self.totals, get_args(ColdKind)
        tokens = {"cache": totals.cached_tokens, "prefill": totals.prefilled_tokens}
        predictions = {
            "right": totals.correct_prediction_count,
            "wrong": totals.prediction_count - totals.correct_prediction_count,
        }
        yield _create_labeled_counter(
            "outcome", totals.outcomes, "turns", "Requests ended.", get_args(Outcome)
        )
        bypass_counts = {bypass["reason"]: bypass["count"] for bypass in self.bypasses}
        yield _create_labeled_counter(
            "reason", bypass_counts, "store_bypasses", "Requests served without the store."
        )
        yield _create_labeled_counter("source", tokens, "prompt_tokens", "Prompt tokens.")
        yield _create_labeled_counter(
            "kind", totals.cold_turns, "cold_turns", "Turns that went cold.", kinds
        )
        yield _create_labeled_counter(
            "kind", totals.lost_tokens, "lost_tokens", "Tokens prefilled again.", kinds
        )
        yield _create_labeled_counter(
            "result", predictions, "ahead_guesses", "Turns that were prefilled ahead."
        )
        yield _create_counter(
            self.usage.idle_tokens, "ahead_tokens", "Tokens prefilled while idle."
        )

    def _collect_predictions(self) -> Iterator[Metric]:
        yield _create_labeled_counter(
            "reason", self.refused_predictions, "ahead_refusals", "Predictions not prefilled."
        )
        for key in ("hits", "misses", "idle_tokens"):  # gauges, since a transform can be dropped
            total = sum(transform[key] for transform in self.transforms)
            yield GaugeMetricFamily(f"qmlx_transform_{key}", "Sum over learned transforms.", total)

    def _collect_speed_metrics(self) -> Iterator[Metric]:
        totals = self.totals
        yield _create_counter(
            totals.timed_tokens, "timed_prefill_tokens", "Tokens of timed prefills."
        )
        yield _create_counter(
            totals.prefill_seconds, "timed_prefill_seconds", "Duration of timed prefills."
        )
        yield _create_counter(
            totals.decoded_tokens, "decode_tokens", "Reply tokens after the first."
        )
        yield _create_counter(totals.decode_seconds, "decode_seconds", "Duration of decoding.")
        yield SummaryMetricFamily(
            "qmlx_first_token_seconds",
            "Time to first token.",
            count_value=totals.first_token_count,
            sum_value=totals.first_token_seconds,
        )

    def _collect_store_metrics(self) -> Iterator[Metric]:
        usage = self.usage
        for name, documentation, memory, disk in (
            (
                "qmlx_store_bytes",
                "Bytes that the store uses.",
                usage.memory_bytes,
                usage.disk_bytes,
            ),
            (
                "qmlx_store_limit_bytes",
                "Size limit of the store.",
                usage.memory_limit,
                usage.disk_limit,
            ),
        ):
            gauge = GaugeMetricFamily(name, documentation, labels=["tier"])
            gauge.add_metric(["memory"], memory)
            gauge.add_metric(["disk"], disk)
            yield gauge
        yield _create_counter(usage.written_bytes, "written_bytes", "Checkpoints written to disk.")


def _create_counter(value: float, name: str, documentation: str) -> Metric:
    return CounterMetricFamily(f"qmlx_{name}", documentation, value)


def _create_labeled_counter(
    label: str,
    counts: Mapping[str, int],
    name: str,
    documentation: str,
    required_labels: Iterable[str] = (),
) -> Metric:
    counter = CounterMetricFamily(f"qmlx_{name}", documentation, labels=[label])
    for key in sorted({*required_labels, *counts}):
        counter.add_metric([key], counts.get(key, 0))
    return counter
