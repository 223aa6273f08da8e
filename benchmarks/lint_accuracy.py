"""Lints public repositories at the commit before a prompt-cache fix, and counts the bugs found.

    python benchmarks/lint_accuracy.py WORK_DIRECTORY --split held-out

WORK_DIRECTORY holds the clones, the checkouts and each checkout's findings.
docs/reference/lint-accuracy.md describes the method.
"""

import argparse
import csv
import json
import os
import random
import subprocess
import sys
from pathlib import Path

CODES_BY_KIND = {
    "clock": {"QL101", "QL104", "QL106", "QL109"},
    "counter": {"QL103", "QL106"},
    "order": {"QL105"},
    "random": {"QL102", "QL106", "QL109"},
    "retrieved": {"QL107"},
}
SAMPLE_SIZE = 60


def check_out_parent(fix, work_directory):
    """Check out the parent of the commit of `fix`, and return the checkout's path."""
    name = fix["repository"].replace("/", "+")
    clone = work_directory / "clones" / name
    checkout = work_directory / "trees" / f"{name}@{fix['commit'][:8]}"
    if not clone.exists():
        url = f"https://github.com/{fix['repository']}"
        subprocess.run(["git", "clone", "--bare", "--filter=blob:none", url, clone], check=True)
    if not checkout.exists():
        checkout.mkdir(parents=True)
        git = ["git", "-C", clone, "--work-tree", checkout]
        environment = os.environ | {"GIT_INDEX_FILE": f"{checkout}.index"}
        subprocess.run([*git, "read-tree", f"{fix['commit']}^"], env=environment, check=True)
        subprocess.run([*git, "checkout-index", "--all"], env=environment)
    return checkout


def run_linter(checkout):
    """Return the exit status, the findings and the CPU time in seconds."""
    command = [sys.executable, "-m", "qmlx_plugins.lint", "--output-format=json", "--select=QL1"]
    start = sum(os.times()[2:4])
    process = subprocess.run(command, cwd=checkout, capture_output=True, text=True)
    Path(f"{checkout}.json").write_text(process.stdout)
    Path(f"{checkout}.log").write_text(process.stderr)
    return process.returncode, json.loads(process.stdout or "[]"), sum(os.times()[2:4]) - start


def matches_location(finding, location):
    """`location` is a path with line ranges (`a.py:5,20-30`), or a path alone.

    A path alone also matches a finding whose message names it as the value's origin or sink.
    """
    path, _, lines = location.partition(":")
    if not lines:
        return finding["filename"] == path or f"({path}:" in finding["message"]
    ranges = [list(map(int, part.split("-"))) for part in lines.split(",")]
    row = finding["location"]["row"]
    return finding["filename"] == path and any(r[0] <= row <= r[-1] for r in ranges)


def matches_fix(finding, fix):
    return finding["code"] in CODES_BY_KIND[fix["kind"]] and any(
        matches_location(finding, location) for location in fix["locations"].split()
    )


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("work_directory", type=Path)
    parser.add_argument("--split", choices=("tuning", "held-out"), required=True)
    options = parser.parse_args()
    with Path(__file__).with_name("lint_fixes.tsv").open() as table:
        fixes = [f for f in csv.DictReader(table, delimiter="\t") if f["split"] == options.split]
    match_count, all_findings = 0, []
    for fix in fixes:
        checkout = check_out_parent(fix, options.work_directory.resolve())
        status, findings, seconds = run_linter(checkout)
        codes = sorted({finding["code"] for finding in findings if matches_fix(finding, fix)})
        match_count += bool(codes)
        all_findings += [(checkout.name, finding) for finding in findings]
        print(
            f"{checkout.name:46} {fix['kind']:9} {' '.join(codes) or 'missed':12}"
            f" exit {status}, {len(findings):3} findings, {seconds:4.1f} s",
            flush=True,
        )
    total = len(all_findings)
    print(f"\nMatched {match_count} of {len(fixes)}. A sample of the {total} findings, to label:")
    for index in sorted(random.Random(0).sample(range(total), min(SAMPLE_SIZE, total))):
        name, finding = all_findings[index]
        location = f"{name}/{finding['filename']}:{finding['location']['row']}"
        print(location, finding["code"], finding["message"])


if __name__ == "__main__":
    main()
