"""Applies a change notice to a text, using only what the model sees."""

import re

SECTION = re.compile(r"(Removed from|Added to) your ([a-z ]+?)(?:,[a-z ]+)? \(lines? (\d+)-?(\d*)")


def apply_notice(texts, notice):
    """Return `texts` (by subject) with `notice` applied, and the notice's other sections."""
    lines, edits, other_sections = notice.strip().split("\n"), [], []
    while lines:
        if heading := SECTION.match(lines[0]):
            verb, subject, first, last = heading.groups()
            length = 2 + int(last or first) - int(first)
            edits.append((verb, subject, int(first) - 1, lines[1:length]))
        else:
            length = [*lines, ""].index("")
            other_sections.append("\n".join(lines[:length]))
        del lines[: length + 1]
    result = {subject: text.split("\n") for subject, text in texts.items()}
    for verb, subject, index, quoted in reversed(edits):
        if verb == "Removed from":
            assert result[subject][index : index + len(quoted)] == quoted
            del result[subject][index : index + len(quoted)]
    for verb, subject, index, quoted in edits:
        if verb == "Added to":
            result[subject][index:index] = quoted
    return {subject: "\n".join(lines) for subject, lines in result.items()}, other_sections
