"""Quote material for a model judge, and read the verdict in its reply."""

import re
from collections.abc import Mapping

from cuelab.text.thinking import split_thinking

YES_OR_NO = {"yes": True, "no": False}

_MARKUP = re.compile(r"[*_`\"'“”#{}\[\]]|\\boxed|\$")
_LABEL = r"(?:(?:the )?(?:final )?(?:answer|verdict|label)(?: is)?\W{1,4})?"


def quote_sections(sections: Mapping[str, str]) -> str:
    """Each text between tags of its name. A text cannot close its own section, or open another."""
    tag = re.compile(f"<(/?(?:{'|'.join(sections)})>)", re.IGNORECASE)
    quoted = []
    for name, text in sections.items():
        safe = tag.sub(r"< \1", text)
        quoted.append(f"<{name}>\n{safe}\n</{name}>")
    return "\n".join(quoted)


def read_verdict(reply: str, verdicts: Mapping[str, bool]) -> bool | None:
    """A verdict opens the reply or is its last line. "No idea" and "yes or no" are none."""
    words = "|".join(verdicts)
    pattern = rf"{_LABEL}({words})(?:\s*$|\s*[.!:;(]|\s+[-–—]|,(?! *(?:or )?(?:{words})\b))"
    lines = _MARKUP.sub("", split_thinking(reply).reply).strip().lower().split("\n")
    found = set()
    for line in (lines[0], lines[-1]):
        if match := re.match(pattern, line.strip()):
            found.add(verdicts[match[1]])
    if len(found) == 1:
        return found.pop()
    return None
