"""Read a file of settings that people write by hand: JSON, YAML or TOML."""

import tomllib
from typing import Any

from cuelab.core.errors import CuelabError, first_line
from cuelab.io.files import PathLike, read_text, suffix_of
from cuelab.io.json_files import parse_json


def parse_document(path: PathLike) -> Any:
    text = read_text(path)
    if suffix_of(path) == ".json":
        return parse_json(text.encode(), path)
    if suffix_of(path) in (".yaml", ".yml"):
        import yaml

        try:
            return yaml.safe_load(text)
        except yaml.YAMLError as error:
            mark = getattr(error, "problem_mark", None)
            where = f"{path}, line {mark.line + 1}" if mark else path
            problem = getattr(error, "problem", None) or first_line(error)
            raise CuelabError(f"{where} is not valid YAML: {problem}.") from error
    if suffix_of(path) != ".toml":  # a sheet would lose the spaces around a cue
        raise CuelabError(f"{path} is not a .json, .yaml or .toml file.")
    try:
        return tomllib.loads(text)
    except tomllib.TOMLDecodeError as error:
        raise CuelabError(f"{path} is not valid TOML: {error}.") from error
