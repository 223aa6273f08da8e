"""Go source: clocks, random values, string building, map order and packages."""

import random
import re
from pathlib import Path

import pytest

HEADER = """package agent
import (
\t"fmt"
\t"time"
\t"github.com/google/uuid"
)
type Index map[string]Tool
func ask(tools map[string]Tool, index Index, names []string, layout string) {
"""
COLLECT = "var list []Tool\nfor _, tool := range %s { list = append(list, tool) }\n"
SEND = "send(Request{Model: model, Tools: list})"
CASES = {
    "Sprintf": ('systemPrompt := fmt.Sprintf("At %s", time.Now())', "QL101"),
    "stored format": ("systemPrompt := fmt.Sprintf(layout, time.Now().Unix())", "QL101"),
    "layout constant": ('systemPrompt := "At " + time.Now().Format(time.RFC3339)', "QL101"),
    "date layout": ('systemPrompt := "On " + time.Now().UTC().Format("2006-01-02")', "QL104"),
    "date constant": ('systemPrompt := "On " + time.Now().Format(time.DateOnly)', "QL104"),
    "month layout": ('systemPrompt := "In " + time.Now().Format("January 2006")', ""),
    "year": ('systemPrompt := fmt.Sprintf("In %d", time.Now().Year())', ""),
    "unknown layout": ('systemPrompt := "At " + time.Now().Format(layout)', "QL106"),
    "uuid": ('send(openai.SystemMessage("Run " + uuid.NewString()))', "QL102"),
    "role constant": ('send(Msg{Role: api.RoleSystem, Content: "Run " + uuid.New()})', "QL102"),
    "user role": ('send(Msg{Role: RoleUser, Content: "Run " + uuid.NewString()})', ""),
    "Fprintf": (
        'var b strings.Builder\nfmt.Fprintf(&b, "At %v", time.Now())\nsystemPrompt := b.String()',
        "QL101",
    ),
    "replace": (
        'systemPrompt := strings.TrimSpace(strings.ReplaceAll(layout, "<t>", time.Now().String()))',
        "QL101",
    ),
    "template": (
        "var b bytes.Buffer\nt.Execute(&b, Data{At: time.Now()})\nsystemPrompt := b.String()",
        "QL101",
    ),
    "map order": (COLLECT % "tools" + SEND, "QL105"),
    "named map type": (COLLECT % "index" + SEND, "QL105"),
    "MCP struct literal": ('send(Request{Model: m, Tools: []Tool{mcp.Tool{Name: "a"}}})', ""),
    "slice order": (COLLECT % "names" + SEND, ""),
    "sorted slice": (COLLECT % "tools" + "sort.Slice(list, less)\n" + SEND, ""),
    "sorted keys": (COLLECT % "slices.Sorted(maps.Keys(tools))" + SEND, ""),
    "unsorted keys": (COLLECT % "slices.Collect(maps.Keys(tools))" + SEND, "QL105"),
    "appended to request": (
        "for _, t := range tools { req.Tools = append(req.Tools, t) }",
        "QL105",
    ),
    "map order in text": (
        'text := ""\nfor name := range tools { text += "Tool " + name }\nsystemPrompt := text',
        "QL105",
    ),
    "copy that JSON sorts": (
        "copied := map[string]Tool{}\nfor k, v := range tools { copied[k] = v }\n"
        'data, _ := json.Marshal(copied)\nsystemPrompt := "Tools: " + string(data)',
        "",
    ),
    "one prompt per map entry": (
        'for name := range tools {\ntext := "Hi"\ntext += "Tool " + name\nsystemPrompt := text\n}',
        "",
    ),
}


@pytest.mark.parametrize(("body", "codes"), CASES.values(), ids=CASES)
def test_function_body(lint, body, codes):
    assert lint.get_codes("agent.go", f"{HEADER}{body}\n}}\n") == codes.split()


def test_a_clock_is_traced_through_packages_interfaces_and_pointer_arguments(lint):
    lint.write_file(
        "agent/agent.go",
        'package agent\nimport "example.com/app/sections"\n'
        "type Agent struct { section sections.Section }\n",
    )
    lint.write_file(
        "agent/prompt.go",
        "package agent\nfunc (a *Agent) systemPrompt() string {\n"
        "var b strings.Builder\na.section.Emit(&b)\nreturn b.String()\n}\n",
    )
    lint.write_file(
        "sections/api.go", "package sections\ntype Section interface { Emit(*Builder) }\n"
    )
    lint.write_file(
        "sections/clock.go",
        "package sections\ntype Clock struct{}\nfunc (Clock) Emit(out *strings.Builder) {\n"
        'out.WriteString("At " + time.Now().String())\n}\n',
    )
    (finding,) = lint.get_findings()
    assert (finding["code"], finding["filename"]) == ("QL101", "sections/clock.go")


def test_a_clock_that_a_constructor_stores_is_a_per_start_value(lint):
    code = (
        "package agent\ntype Agent struct { born time.Time }\n"
        "func NewAgent() *Agent { return &Agent{born: time.Now()} }\n"
        'func (a *Agent) SystemPrompt() string { return fmt.Sprintf("Born %s", a.born) }\n'
    )
    assert lint.get_codes("agent.go", code) == ["QL109"]


@pytest.mark.parametrize(
    ("caller", "codes"),
    [
        ("", ["QL105"]),
        ("sort.Slice(all, less)", []),
        ("sort.Slice(all, less) }\nfunc use() { list(nil)", ["QL105"]),
    ],
)
def test_a_function_that_returns_tools_is_a_sink_unless_every_caller_sorts(lint, caller, codes):
    code = (
        "package agent\nfunc list(tools map[string]Tool) []ToolSpec {\n"
        f"{COLLECT % 'tools'}return list\n}}\nfunc show() {{ all := list(nil); {caller} }}\n"
    )
    assert lint.get_codes("agent.go", code) == codes


def test_a_function_that_builds_untyped_tool_definitions_in_a_loop_is_a_sink(lint):
    code = (
        "package agent\nfunc export(all map[string]Entry) []any {\nvar list []any\n"
        'for _, e := range all { list = append(list, M{"description": e.A, "parameters": e.B}) }\n'
        "return list\n}\n"
    )
    assert lint.get_codes("agent.go", code) == ["QL105"]


@pytest.mark.parametrize("seed", range(5))
def test_damaged_go_and_rust_source_does_not_raise(lint, seed):
    rng = random.Random(seed)
    for path in sorted(Path(__file__).with_name("cases").rglob("*.[gr][os]")):
        tokens = re.findall(r"\w+|\W", path.read_text())
        for number in range(8):
            text = "".join(token for token in tokens if rng.random() > 0.03)
            lint.write_file(f"{number}/{path.name}", text)
    assert lint.run() in (0, 1)
