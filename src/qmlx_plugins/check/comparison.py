"""Runs the conversation on a stock, a patched and an uncached server, and compares the replies."""

from collections.abc import Sequence
from dataclasses import dataclass

from rich.console import Console
from rich.table import Table

from qmlx_plugins.check import metal, notice_evaluation
from qmlx_plugins.check.conversation import (
    FIRST,
    Progress,
    Step,
    replay_conversation,
    request_logprobs,
    run_conversation,
    wait_for_status,
)
from qmlx_plugins.check.logprob_drift import TOLERANCE, measure_drift
from qmlx_plugins.check.process import ServerError, ServerProcess
from qmlx_plugins.check.reply import Reply
from qmlx_plugins.check.servers import ServerFactory

_LOG_TAIL_LINE_COUNT = 30


@dataclass(frozen=True)
class ComparisonRow:
    stock: Step
    patched: Step
    uncached: Reply | None  # from a full prefill with the patched run's split positions

    @property
    def drift(self) -> float | None:
        return measure_drift(self.uncached, self.patched.scored_reply) if self.uncached else None

    @property
    def is_cold(self) -> bool:
        """Whether under half was cached. The system prompt alone is over half of every prompt."""
        reply = self.patched.timed_reply
        return self.patched.name != FIRST and reply.cached_tokens < reply.prefilled_tokens


@dataclass(frozen=True)
class Comparison:
    rows: list[ComparisonRow]
    stock_is_reference: bool
    is_attached: bool
    problems: list[str]  # as `status` would show them
    notice_results: list[str]  # how well the model follows append-only's change notices
    patched_log: str
    metal_timings: Sequence[str] = ()

    def list_failures(self) -> list[str]:
        failures = [] if self.is_attached else ["qmlx-plugins did not attach to the server"]
        if self.is_attached and self.rows[0].uncached is None:
            failures.append(" ".join(["every turn was left to the host's cache.", *self.problems]))
        for row in self.rows:
            name, reply = row.patched.name, row.patched.timed_reply
            if row.is_cold:
                failures.append(
                    f"{name}: cold, prefilled {reply.prefilled_tokens} of {reply.prompt_tokens} "
                    "tokens"
                )
            if row.drift and row.drift > TOLERANCE:
                failures.append(
                    f"{name}: the answer is not an uncached run's, drift {row.drift:.2g}"
                )
            drift = measure_drift(row.stock.scored_reply, row.patched.scored_reply)
            if self.stock_is_reference and drift > TOLERANCE:
                failures.append(f"{name}: the answer is not the stock server's, drift {drift:.2g}")
        return failures

    def build_table(self) -> Table:
        caption = "Drift: how far log-probabilities lie from an uncached run's."
        table = Table("", caption=caption, box=None, pad_edge=False)
        reply_headings = [
            f"{metric}\n{server_name}"
            for metric in ("prefill", "1st token")
            for server_name in ("stock", "ours")
        ]
        for heading in ("prompt\ntokens", *reply_headings, "drift"):
            table.add_column(heading, justify="right")
        for row in self.rows:
            replies = (row.stock.timed_reply, row.patched.timed_reply)
            table.add_row(
                row.stock.name,
                f"{row.stock.timed_reply.prompt_tokens:,}",
                *(f"{reply.prefilled_tokens:,}" for reply in replies),
                *(f"{reply.ttft:.2f} s" for reply in replies),
                "-" if row.drift is None else f"{row.drift:.2g}",
            )
        return table

    def print_report(self, error_console: Console) -> bool:
        """Print the result, and return whether the check passed."""
        console = Console(markup=False, highlight=False)
        console.print(self.build_table())
        if self.notice_results:
            heading = "To judge stability.append_only: answers that followed a changed line, given"
            console.out(heading, *self.notice_results, sep="\n  ")
        if self.metal_timings:
            console.out("On this GPU:", *self.metal_timings, sep="\n  ")
        if failures := self.list_failures():
            log_tail = self.patched_log.splitlines()[-_LOG_TAIL_LINE_COUNT:]
            error_console.out("The patched server's log ends:", *log_tail, sep="\n")
            console.out(*(f"FAILED {failure}" for failure in failures), sep="\n", style="red")
            return False
        for problem in self.problems:
            console.out(f"Problem: {problem}", style="yellow")
        console.out(
            "PASSED attached, warm on every turn after the first, answers agree", style="green"
        )
        return True


def compare_servers(
    servers: ServerFactory, tokens: int, progress: Progress, *, evaluate_notices: bool = False
) -> Comparison:
    """Start each server in turn, so that only one copy of the weights is ever loaded."""
    progress("stock: starting")
    with servers.create_stock_server() as stock:
        expected = run_conversation(stock, tokens, lambda step: progress(f"stock: {step}"))
    progress("patched: starting")
    with servers.create_patched_server() as patched:
        actual = replay_conversation(patched, expected, lambda step: progress(f"patched: {step}"))
        status = patched.get_status()
        uses_metal = bool(status and status["scheduler"]["uses_metal"])
        timings = []
        if uses_metal:
            progress("patched: timing a turn after a pause")
            # Use a separate prompt: another run of the conversation would alter its split plan.
            body = patched.build_body(
                [{"role": "user", "content": "Say OK."}], max_tokens=1, tools=None
            )
            timings.append(metal.measure_keep_alive(servers, patched, body))
        notice_results = (
            _evaluate_notices(servers, patched, progress) if status and evaluate_notices else []
        )
        patched.stop()  # SIGTERM, so that the recorder logs the last run
    if status and uses_metal and (shape := status["scheduler"]["attention_shape"]):
        progress("timing attention")
        timings += metal.measure_fused_attention(servers, shape)
    references = _run_uncached(servers, actual, progress)
    rows = [ComparisonRow(*fields) for fields in zip(expected, actual, references, strict=True)]
    problems = status["problems"] if status else []
    return Comparison(
        rows,
        servers.stock_is_reference,
        bool(status),
        problems,
        notice_results,
        patched.log,
        timings,
    )


def _evaluate_notices(
    servers: ServerFactory, server: ServerProcess, progress: Progress
) -> list[str]:
    progress("patched: evaluating append-only's change notices")
    servers.rewrite_config("stability.append_only = true")
    wait_for_status(server, lambda status: status["config"]["settings"]["stability"]["append_only"])
    try:
        return notice_evaluation.evaluate_notices(server)
    except ServerError as error:
        return [f"not measured: {str(error).splitlines()[0]}"]


def _run_uncached(
    servers: ServerFactory, steps: list[Step], progress: Progress
) -> list[Reply | None]:
    """Return each step's reply from a full prefill, or Nones if the engine served no step."""
    if (server := servers.create_uncached_server()) is None:
        return [None] * len(steps)
    progress("uncached: starting")
    replies: list[Reply | None] = []
    with server:
        for step in steps:
            progress(f"uncached: {step.name}")
            replies.append(reply := request_logprobs(server, step.timed_reply.body))
            if reply.cached_tokens:
                raise ServerError("the run that should be uncached was served from a cache")
    return replies
