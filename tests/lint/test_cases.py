"""Runs the inputs under cases/. Each name states the expected result.

`expect-QL101-*` has exactly that finding, `expect-none-*` and `expect-exit0-*` have none, and
`expect-exit2-*` is rejected. A name that continues with `naming-` gives the cause in the message.
"""

from pathlib import Path

import pytest

CASES = sorted(Path(__file__).with_name("cases").glob("expect-*"))


@pytest.mark.parametrize("case", CASES, ids=lambda case: case.name)
def test_case_has_the_result_in_its_name(lint, case):
    _, expected, description = case.stem.split("-", 2)
    if expected == "exit2":
        assert lint.run(case) == 2
        cause = description.removeprefix("naming-").removesuffix("-log").replace("-", " ")
        assert cause in lint.err.replace(str(case), "").replace("-", " ")
        return
    codes = [finding["code"] for finding in lint.get_findings(case)]
    assert codes == ([expected] if expected.startswith("QL") else [])
    assert expected == "exit0" or not lint.err
