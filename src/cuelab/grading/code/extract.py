"""Find the program in a response: a function's body that goes on from the prompt, or whole code.

Code is only parsed here, never run.
"""

import ast
import re
import warnings

_FENCE = re.compile(r"^[ \t]*```[\w+]*[ \t]*\r?$\n?|```[ \t]*\r?$", re.MULTILINE)
_INDENTED = re.compile(r"(?:[ \t]*\r?\n|[ \t]+\S.*\n?|#.*\n)*")
_CODE_START = re.compile(r"^(?:def |async def |class |import |from \S+ import |@)", re.MULTILINE)
_DEFINITIONS = (ast.FunctionDef, ast.AsyncFunctionDef, ast.ClassDef)
_MOST_CUTS = 50


def _parse_start(code: str) -> ast.Module | None:
    """The longest start of the code that is valid, since prose or a cut-off line may follow it."""
    lines = code.split("\n")
    for _ in range(_MOST_CUTS):
        try:
            with warnings.catch_warnings(action="ignore"):
                return ast.parse("\n".join(lines))
        except SyntaxError as error:
            # Go back to the start of the top-level statement that holds the error.
            end = min((error.lineno or 1) - 1, len(lines) - 1)
            while end > 0 and not re.match(r"[^\s#)\]}]", lines[end]):
                end -= 1
            lines = lines[:end]
        except (ValueError, RecursionError, MemoryError):
            return None
    return None


def _is_needed(node: ast.stmt, defined: set[str]) -> bool:
    """Helpers, imports and constants are. Demonstrations and the model's own tests are not."""
    if isinstance(node, (*_DEFINITIONS, ast.Import, ast.ImportFrom)):
        return True
    if isinstance(node, ast.If) and "__name__" in ast.dump(node.test):
        return False
    names = {part.id for part in ast.walk(node) if isinstance(part, ast.Name)}
    return not isinstance(node, ast.Assert) and names.isdisjoint({*defined, "input", "print"})


def _needed_code(code: str, entry_point: str, already: set[str]) -> str:
    """What the function needs of some top-level code. `already` names what must not be replaced."""
    module = _parse_start(code)
    lines = code.split("\n")
    kept = []
    for node in module.body if module else ():
        name = node.name if isinstance(node, _DEFINITIONS) else None
        if name not in already and _is_needed(node, {entry_point}):
            decorators = [part.lineno for part in getattr(node, "decorator_list", ())]
            kept += lines[min([node.lineno, *decorators]) - 1 : node.end_lineno]
    return "\n".join(kept) + "\n" if kept else ""


def _body_and_helpers(piece: str, entry_point: str) -> str | None:
    indented = _INDENTED.match(piece)
    body = indented[0] if indented else ""
    if not re.match(r"(?:\s*\n)?(?:[ \t]{2}|\t)", body) or not body.strip():
        return None
    if helpers := _needed_code(piece[len(body) :], entry_point, already={entry_point}):
        return f"{body.rstrip()}\n\n{helpers}"
    return body


def find_code(reply: str, entry_point: str, *, continues: bool) -> str | None:
    """`continues` says that the prompt ends inside the function, so a body alone will do.

    A fence may be stray or left open, so the pieces between fences are all treated alike.
    """
    pieces = _FENCE.split(reply)
    if continues and (body := _body_and_helpers(pieces[0], entry_point)):
        return body

    defines = re.compile(rf"^(?:async )?def {re.escape(entry_point)}\b", re.MULTILINE)
    code = [piece[start.start() :] for piece in pieces if (start := _CODE_START.search(piece))]
    whole = [index for index, piece in enumerate(code) if defines.search(piece)]
    if whole:
        earlier = [_needed_code(piece, entry_point, {entry_point}) for piece in code[: whole[-1]]]
        main = _needed_code(code[whole[-1]], entry_point, set())
        if not defines.search(main):
            main = code[whole[-1]]  # it has a syntax error, and will fail as it stands
        return "\n" + "".join(earlier) + main
    for piece in reversed(pieces[1:]) if continues else ():
        if body := _body_and_helpers(piece, entry_point):
            return body
    return None
