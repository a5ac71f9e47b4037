"""A process that compares answers with math-verify."""

import re
from typing import Any

from cuelab.tasks.serve import serve


def _parse(answer: str) -> Any:
    from math_verify import parse

    # Bare LaTeX is misread, so it goes in a box.
    bare = re.sub(r"(?<!\\)\$", "", answer).replace("\n", " ")
    return parse(f"$\\boxed{{{bare}}}$", parsing_timeout=None)


def _compare(gold: str, answer: str) -> bool:
    from math_verify import verify

    return verify(_parse(gold), _parse(answer), timeout_seconds=None)


if __name__ == "__main__":
    serve(_compare, lambda: _compare("x+1", "1+x"))
