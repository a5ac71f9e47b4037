"""The bytes that each token adds to a text.

Decoding a token alone is not enough: it may hold part of a character, and SentencePiece drops its
leading space.
"""

import re
from functools import cache

from cuelab.text.tokenizer import Tokenizer

_BYTE_TOKEN = re.compile(r"<0x([0-9A-F]{2})>")  # SentencePiece's byte fallback


@cache
def _byte_level_table() -> dict[int, int]:
    """Byte-level BPE writes a printable byte as itself, and the others in order from U+0100."""
    printable = {*range(0x21, 0x7F), *range(0xA1, 0xAD), *range(0xAE, 0x100)}
    others = [byte for byte in range(256) if byte not in printable]
    return {0x100 + place: byte for place, byte in enumerate(others)}


def token_bytes(tokenizer: Tokenizer) -> list[bytes]:
    """By token id. An id with no token has no bytes."""
    backend = tokenizer.backend
    pieces = backend.convert_ids_to_tokens(list(range(len(tokenizer))))
    added = backend.added_tokens_decoder
    newline = backend.convert_ids_to_tokens(list(tokenizer.encode("a\nb")))
    is_byte_level = "Ċ" in "".join(newline)
    is_sentencepiece = not is_byte_level and "▁" in "".join(filter(None, pieces))

    spellings = []
    for token, piece in enumerate(pieces):
        if piece is None:
            spellings.append(b"")
        elif token in added:
            spellings.append(tokenizer.decode_continuation([token]).encode())
        elif is_byte_level:
            spellings.append(piece.translate(_byte_level_table()).encode("latin-1", "replace"))
        elif byte := _BYTE_TOKEN.fullmatch(piece):
            spellings.append(bytes.fromhex(byte[1]))
        elif is_sentencepiece:
            spellings.append(piece.replace("▁", " ").encode())
        else:
            spellings.append(tokenizer.decode_continuation([token]).encode())
    return spellings
