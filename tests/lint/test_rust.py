"""Rust source: clocks, random values, macros, hash order, modules and traits."""

import pytest

HEADER = """use std::collections::{BTreeMap, HashMap};
async fn ask(tools: &Arc<RwLock<HashMap<String, Tool>>>, tree: BTreeMap<String, Tool>, on: bool) {
"""
COLLECT = "let mut list: Vec<_> = %s.values().map(|tool| tool.schema()).collect();"
SEND = "send(Request { model, tools: list });"
CASES = {
    "format": ('let system_prompt = format!("At {}", chrono::Utc::now().to_rfc3339());', "QL101"),
    "captured name": ('let t = Utc::now(); let system_prompt = format!("At {t:?}");', "QL101"),
    "named argument": ('let system_prompt = format!("At {t}", t = Utc::now());', "QL101"),
    "escaped braces": ('let t = Utc::now(); let system_prompt = format!("At {{t}}");', ""),
    "date": ('let system_prompt = format!("On {}", Local::now().format("%Y-%m-%d"));', "QL104"),
    "year": ('let system_prompt = format!("In {}", Local::now().year());', ""),
    "uuid": ('send(ChatMessage::system(format!("Run {}", uuid::Uuid::new_v4())));', "QL102"),
    "user role": ('send(json!({"role": "user", "content": format!("At {}", Utc::now())}));', ""),
    "role variant": (
        'send(vec![Message { role: Role::System, content: Some(format!("At {}", Utc::now())) }]);',
        "QL101",
    ),
    "writeln": (
        'let mut s = String::new(); writeln!(s, "At {}", Utc::now())?; let system_prompt = s;',
        "QL101",
    ),
    "if": ('let system_prompt = if on { format!("At {}", Utc::now()) } else { a() };', "QL101"),
    "match": (
        'let system_prompt = match Some(Utc::now()) { Some(t) => format!("At {t}"), None => a() };',
        "QL101",
    ),
    "discarded value": ('let system_prompt = { format!("At {}", Utc::now()); a() };', ""),
    "hash order": (COLLECT % "tools.read().await" + SEND, "QL105"),
    "tree order": (COLLECT % "tree" + SEND, ""),
    "sorted": (COLLECT % "tools" + "list.sort_by_key(|t| t.name);" + SEND, ""),
    "collected into a tree": (
        "let sorted = tools.iter().collect::<BTreeMap<_, _>>();" + COLLECT % "sorted" + SEND,
        "",
    ),
    "for loop": (
        "let mut s = String::new(); for (name, _) in tools { s.push_str(name); }"
        "let system_prompt = s;",
        "QL105",
    ),
    "template context": (
        "let system_prompt = template.render(context! { on, at => Utc::now() });",
        "QL101",
    ),
    "displayed notice": (
        'show(Line { role: "system", content: format!("At {}", Utc::now()), indent: 2 });',
        "",
    ),
    "counter in a loop": (
        'let mut n = 0; for _ in tools { n += 1; } let system_prompt = format!("Tools: {n}");',
        "",
    ),
    "count": ('let system_prompt = format!("Tools: {}", tools.keys().len());', ""),
}


@pytest.mark.parametrize(("body", "codes"), CASES.values(), ids=CASES)
def test_function_body(lint, body, codes):
    assert lint.get_codes("agent.rs", f"{HEADER}{body}\n}}\n") == codes.split()


def test_a_clock_is_traced_through_modules_traits_and_mutable_references(lint):
    lint.write_file(
        "src/agent/mod.rs",
        "use crate::sections::Section;\npub struct Agent { sections: Vec<Box<dyn Section>> }\n",
    )
    lint.write_file(
        "src/agent/prompt.rs",
        "use super::Agent;\nimpl Agent {\n    fn system_prompt(&self) -> String {\n"
        "let mut text = String::new();\n"
        "for section in &self.sections { section.emit(&mut text); }\ntext } }\n",
    )
    lint.write_file(
        "src/sections/mod.rs", "pub trait Section {\n    fn emit(&self, out: &mut String);\n}"
    )
    lint.write_file(
        "src/sections/clock.rs",
        "struct Clock;\nimpl Section for Clock {\n    fn emit(&self, out: &mut String) {\n"
        'out.push_str(&format!("é at {}", Utc::now())); } }\n',
    )
    (finding,) = lint.get_findings()
    assert (finding["code"], finding["filename"]) == ("QL101", "src/sections/clock.rs")
    assert finding["location"] == {"row": 4, "column": 34}


@pytest.mark.parametrize(
    ("element", "codes"), [("ToolSpec", ["QL105"]), ("&ToolSpec", []), ("Arc<dyn Tool>", [])]
)
def test_only_a_list_of_owned_tool_definitions_is_a_sink(lint, element, codes):
    code = f"fn list(all: &HashMap<String, T>) -> Vec<{element}> {{ all.values().collect() }}"
    assert lint.get_codes("agent.rs", code) == codes


def test_a_test_module_is_skipped(lint):
    module = 'mod checks { fn f() { let system_prompt = format!("At {}", Utc::now()); } }'
    assert lint.get_codes("agent.rs", module) == ["QL101"]
    assert lint.get_codes("agent.rs", f"#[cfg(test)]\n{module}") == []


@pytest.mark.parametrize("root", ["crate::agent", "super"])
def test_an_import_resolves_to_the_function_in_its_own_crate(lint, root):
    for number in range(40):
        value = "Utc::now()" if number == 39 else "1"
        function = f'pub fn header() -> String {{ format!("At {{}}", {value}) }}'
        lint.write_file(f"c{number}/src/agent/util.rs", function)
    caller = f"use {root}::util::header;\nfn system_prompt() -> String {{ header() }}"
    lint.write_file("c39/src/agent/chat.rs", caller)
    assert [finding["filename"] for finding in lint.get_findings()] == ["c39/src/agent/util.rs"]
