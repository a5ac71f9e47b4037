"""The published text rules as regular expressions: the oracle for the scanner."""

import re

MATHS = re.compile(
    r"\\[\\$]|\$\$(?:\\[\\$]|(?!\$\$|\\[\\$]).)*\$\$|\$\$|\$(?:\\[\\$]|(?!\\[\\$])[^$\n])*\$"
    r"|\\\((?:\\[\\$]|(?!\\[\\$)]).)*\\\)|\\\[(?:\\[\\$]|(?!\\[\\$\]]).)*\\\]",
    re.DOTALL,
)
FILLER = "\ue000"
CLOSERS = r"""["')\]}*_]*+"""
LIST_NUMBER = rf"(?:_|[^\w\n{FILLER}.!?。$\\<])*\d{{1,3}}[.)]{CLOSERS}(?=[ \t])"
END = re.compile(
    rf"(?P<list>^{LIST_NUMBER})|\n|[.!?。]{CLOSERS}(?=[ \t]++[^a-z])|。{CLOSERS}(?=[一-鿿])", re.M
)
ANYWHERE = {
    "wait": "wait",
    "hold on": "hold +on",
    "hmm": "hm+",
    "actually": "actually",
    "alternatively": "alternatively",
    "recheck": r"let(?: +me| +us|'s) +(?:(?:re-?|double-?|double +)?check|(?:re-?)?verify"
    r"|re-?(?:examine|evaluate|consider|calculate|compute))",
    "mistake": r"(?:i|we) +(?:made|make|see|spotted|found) +an? +(?:mistake|error)|mistake",
    "not right": r"(?:that|this|it)(?:(?: +is +not|'s +not| +isn't) +(?:right|correct)"
    r"|(?: +is|'s) +(?:wrong|incorrect)| +(?:does +not|doesn't) +(?:seem|look) +right)",
}
FIRST = {"but": "but", "however": "however", "oh": "oh", "no": "no(?=[,.!])"}
CHINESE = {"等等": "等等|等一下|稍等", "不对": "不对"}


def masked(text):
    def fill(match):
        return match[0] if len(match[0]) == 2 else FILLER * len(match[0])

    return MATHS.sub(fill, text.replace("’", "'"))


def sentences(text):
    """(start, end, where its first word starts, words)."""
    plain, found, start, body = masked(text) + "\n", [], 0, 0
    for match in END.finditer(plain):
        if match["list"]:
            body = match.end()
            continue
        piece, rest = plain[start : match.end()], plain[body : match.end()]
        if first := re.search(rf"[^\W_]|{FILLER}", rest):
            words = sum(bool(re.search(rf"[^\W_]|{FILLER}", chunk)) for chunk in rest.split())
            begin = start + len(piece) - len(piece.lstrip())
            found.append((begin, start + len(piece.rstrip()), body + first.start(), words))
        start = body = match.end()
    return found


def occurrences(text):
    """Of each marker, (start, end, initial, canonical)."""
    plain, firsts = masked(text), {first for _, _, first, _ in sentences(text)}
    whole = r"(?<![a-z0-9])(?<![a-z0-9]_)(?:{})(?!_?[a-z0-9])"
    patterns = {name: whole.format(p) for name, p in (ANYWHERE | FIRST).items()} | CHINESE
    return {
        name: [
            (m.start(), m.end(), m.start() in firsts, is_canonical(plain, m))
            for m in re.finditer(pattern, plain, re.IGNORECASE)
            if name not in FIRST or m.start() in firsts
        ]
        for name, pattern in patterns.items()
    }


def is_canonical(plain, match):
    return match[0][0].isupper() and not match[0][1].isupper() and plain[match.end() :][:1] == ","
