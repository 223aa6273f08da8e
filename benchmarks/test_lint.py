"""Times the whole `qmlx-lint` command, start-up included: pytest benchmarks/test_lint.py"""

import json
import os
import random
import subprocess
import sys

import pytest

WORDS = ["read", "the", "file", "before", "you", "edit", "it", "and", "run", "tests", "again"]
# A fresh parent reports the command's peak memory, which would otherwise start at pytest's.
LAUNCHER = """
import resource, subprocess, sys
subprocess.run([sys.executable, "-m", "qmlx_plugins.lint", sys.argv[1]])
unit = 1 if sys.platform == "darwin" else 1024
print(resource.getrusage(resource.RUSAGE_CHILDREN).ru_maxrss * unit // 10**6)
"""


def generate_text(rng, lines):
    return "\n".join(" ".join(rng.choices(WORDS, k=14)) for _ in range(lines))


def write_prompts(directory, count):
    """Files of 3 kB in five formats. One in ten has a clock."""
    rng = random.Random(0)
    for number in range(count):
        text = generate_text(rng, 45) + (
            "\nHelp {{ name }}." if number % 10 else "\nIt is {{ now }}."
        )
        suffix, content = [
            ("md", text),
            ("j2", text),
            ("yaml", "system: |\n  " + text.replace("\n", "\n  ")),
            ("json", json.dumps({"system": text})),
            ("toml", f'system = """{text}"""'),
        ][number % 5]
        (directory / f"system-{number}.{suffix}").write_text(content)


def write_project(directory, count):
    """Write packages of five 3 kB files, in Python or TypeScript. A clock flows through each."""
    rng = random.Random(0)
    for number in range(count):
        package, step = divmod(number, 5)
        inner = f"part_{step - 1}()" if step else None
        name = "build_system_prompt" if step == 4 else f"part_{step}"
        lines = generate_text(rng, 24).splitlines()
        if package % 2:
            suffix, header = "py", f"from .m{step - 1} import part_{step - 1}\n"
            filler = [f"def f{n}(x):\n    return x.get('{line}')\n" for n, line in enumerate(lines)]
            body = f"def {name}():\n    return f'At {{{inner or 'time.time()'}}}'\n"
        else:
            suffix, header = "ts", f"import {{ part_{step - 1} }} from './m{step - 1}'\n"
            filler = [f"const f{n} = (x) => x.get('{line}')\n" for n, line in enumerate(lines)]
            body = f"export const {name} = () => `At ${{{inner or 'Date.now()'}}}`\n"
        path = directory / f"p{package}" / f"m{step}.{suffix}"
        path.parent.mkdir(exist_ok=True)
        path.write_text((header if step else "") + "".join(filler) + body)


def write_go_and_rust_project(directory, count):
    """Write the same packages as `write_project`, in Go or Rust."""
    rng = random.Random(0)
    for number in range(count):
        package, step = divmod(number, 5)
        name = "build_system_prompt" if step == 4 else f"part_{step}"
        lines = list(enumerate(generate_text(rng, 24).splitlines()))
        if package % 2:
            suffix, header = "go", f"package p{package}\n"
            value = f"part_{step - 1}()" if step else "time.Now()"
            filler = [f'func f{step}_{n}(x T) string {{ return x.Get("{t}") }}\n' for n, t in lines]
            body = f'func {name}() string {{ return fmt.Sprintf("At %v", {value}) }}\n'
        else:
            suffix, header = "rs", f"use super::m{step - 1}::part_{step - 1};\n" if step else ""
            value = f"part_{step - 1}()" if step else "Utc::now()"
            filler = [f'fn f{n}(x: T) -> String {{ x.get("{t}") }}\n' for n, t in lines]
            body = f'pub fn {name}() -> String {{ format!("At {{}}", {value}) }}\n'
        path = directory / f"p{package}" / f"m{step}.{suffix}"
        path.parent.mkdir(exist_ok=True)
        path.write_text(header + "".join(filler) + body)


def write_log(path, megabytes, system_lines, message_lines):
    """Twenty interleaved conversations at a time, of ten turns. Half include a message id."""
    rng = random.Random(0)
    rules = generate_text(rng, system_lines)
    with path.open("w") as log:
        while log.tell() < megabytes * 10**6:
            histories = [[] for _ in range(20)]
            for _ in range(10):
                for number, history in enumerate(histories):
                    history.append({"role": "user", "content": generate_text(rng, message_lines)})
                    message_id = rng.randrange(10**6) if number % 2 else 0
                    system = {"role": "system", "content": f"{rules}\nid: {message_id}"}
                    log.write(json.dumps({"messages": [system, *history]}) + "\n")
                    history.append(
                        {"role": "assistant", "content": generate_text(rng, message_lines)}
                    )


def run_python(*arguments):
    return subprocess.run([sys.executable, *arguments], capture_output=True, text=True).stdout


def measure_command(benchmark, arguments, rounds):
    """Also records CPU time, which depends less on machine load than elapsed time."""
    start = sum(os.times()[2:4])
    output = benchmark.pedantic(run_python, arguments, rounds=rounds)
    benchmark.extra_info["cpu_seconds"] = round((sum(os.times()[2:4]) - start) / rounds, 2)
    return output


@pytest.fixture(autouse=True, scope="module")
def enable_bytecode_cache(tmp_path_factory):
    """An installed package has compiled bytecode, whatever this environment says."""
    with pytest.MonkeyPatch.context() as patch:
        patch.delenv("PYTHONDONTWRITEBYTECODE", raising=False)
        patch.setenv("PYTHONPYCACHEPREFIX", str(tmp_path_factory.mktemp("bytecode")))
        write_prompts(directory := tmp_path_factory.mktemp("warm-up"), 5)
        write_project(directory, 10)
        run_python("-c", LAUNCHER, directory)
        yield


@pytest.mark.parametrize("count", [10, 1_000, 10_000])
def test_prompt_files(benchmark, tmp_path, count):
    write_prompts(tmp_path, count)
    output = measure_command(benchmark, ("-m", "qmlx_plugins.lint", tmp_path), rounds=3)
    assert f"Found {count // 10:,} error" in output


@pytest.mark.parametrize("count", [10, 1_000, 10_000])
@pytest.mark.parametrize("write_files", [write_project, write_go_and_rust_project])
def test_source_files(benchmark, tmp_path, write_files, count):
    write_files(tmp_path, count)
    output = measure_command(benchmark, ("-m", "qmlx_plugins.lint", tmp_path), rounds=1)
    assert f"Found {count // 5:,} error" in output


@pytest.mark.parametrize("megabytes", [20, 200])
@pytest.mark.parametrize("lines", [(250, 20), (20, 2)], ids=["30kB-requests", "3kB-requests"])
def test_request_log(benchmark, tmp_path, lines, megabytes):
    log = tmp_path / "requests.jsonl"
    write_log(log, megabytes, *lines)
    output = measure_command(benchmark, ("-c", LAUNCHER, log), rounds=1)
    log.unlink()
    benchmark.extra_info["peak_megabytes"] = int(output.split()[-1])
    assert "QL301" in output
    assert "Found 1 error" in output
