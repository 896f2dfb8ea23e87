"""Parses YAML files and `key=value` overrides into trees of plain values, and walks such trees."""

import re
from collections.abc import Iterator
from typing import Any

import yaml

from xdeepfm.configs.errors import UserError

Tree = dict[str, Any]
KeyPath = tuple[str, ...]  # a feature's name may hold a dot, so a dotted key would be ambiguous
MAX_CHARACTERS = 1_000_000
MAX_DEPTH = 12


class _Loader(yaml.SafeLoader):
    """A YAML loader that leaves `no`, `007` and `1.10` as text, for the key's type to interpret."""

    yaml_implicit_resolvers: dict[Any, Any] = {}  # noqa: RUF012

    def construct_mapping(self, node: yaml.MappingNode, deep: bool = False) -> dict[Any, Any]:
        seen = set()
        for key, _ in node.value:
            if isinstance(key, yaml.ScalarNode) and key.value != "<<":
                if key.value in seen:
                    raise yaml.YAMLError(
                        f"{key.value!r} is set twice (line {key.start_mark.line + 1})"
                    )
                seen.add(key.value)
                key.tag = "tag:yaml.org,2002:str"
        return super().construct_mapping(node, deep)


for _tag, _pattern in {
    "null": "null|~|",
    "bool": "true|false",
    "int": "0|-?[1-9][0-9]{0,18}",
    "merge": "<<",
}.items():
    _Loader.add_implicit_resolver(
        f"tag:yaml.org,2002:{_tag}", re.compile(f"^(?:{_pattern})$"), None
    )


def parse_yaml(text: str, source: str) -> Any:
    if len(text) > MAX_CHARACTERS:
        raise UserError(f"{source} is over {MAX_CHARACTERS:,} characters: too long for a config.")
    try:
        tree = yaml.load(text, _Loader)
    except (yaml.YAMLError, RecursionError) as error:
        raise UserError(f"{source} is not valid YAML: {error}") from None
    level = [tree]
    for _ in range(MAX_DEPTH):  # aliases can make a short file enormous, or endless
        inner = (
            n.values() if isinstance(n, dict) else n for n in level if isinstance(n, dict | list)
        )
        level = []
        for children in inner:
            level += children
            if len(level) > MAX_CHARACTERS:
                raise UserError(f"{source} expands to over {MAX_CHARACTERS:,} values.")
    if level:
        raise UserError(f"{source} is nested more than {MAX_DEPTH} levels deep.")
    return tree


def parse_override(override: str) -> Tree:
    key, equals, text = override.partition("=")
    if not equals or not key:
        raise UserError(f"{override!r} is not an override. Write key=value, as in train.epochs=3.")
    # Any other value stays literal text, so that `|`, `>50K` and `*.csv` need no quotes.
    is_yaml = re.fullmatch(r"""\[.*\]|\{.*\}|".*"|'.*'|null|true|false|-?\d+|""", text, re.DOTALL)
    tree: Any = parse_yaml(text, override) if is_yaml else text
    for name in reversed(key.split(".", 2 if key.startswith("spark.conf.") else MAX_DEPTH)):
        tree = {name: tree}
    return tree


def escape_references(value: Any) -> Any:
    """Escapes `${`, so that OmegaConf leaves the text in a tree as it is."""
    if isinstance(value, dict):
        return {key: escape_references(item) for key, item in value.items()}
    if isinstance(value, list):
        return [escape_references(item) for item in value]
    return re.sub(r"(\\*)\$\{", r"\1\1\\${", value) if isinstance(value, str) else value


def merged(base: Tree, tree: Tree) -> Tree:
    """Returns the base with the tree's values in place of its own, section by section."""
    result = dict(base)
    for key, value in tree.items():
        both_sections = isinstance(value, dict) and isinstance(base.get(key), dict)
        result[key] = merged(base[key], value) if both_sections else value
    return result


def key_paths(tree: Any, path: KeyPath = ()) -> Iterator[tuple[KeyPath, Any]]:
    """Yields the path and the value of each leaf of a tree."""
    if isinstance(tree, dict):
        for name, child in tree.items():
            yield from key_paths(child, (*path, name))
    else:
        yield path, tree


def leaves(tree: Any, prefix: str = "") -> Iterator[tuple[str, Any]]:
    """Yields the dotted key and the value of each leaf of a tree."""
    for path, value in key_paths(tree, (prefix,) if prefix else ()):
        yield ".".join(path), value
