"""YAML as a tree of texts that remember their lines.

Nothing is constructed from it. So `1e-5`, `010` and `no` reach their reader as they were typed, a tag runs
no code, and an alias costs nothing until somebody walks it.
"""

from dataclasses import dataclass
from pathlib import Path

import yaml

from ptxgen.errors import UsageError
from ptxgen.utils.files import read_text

_MAX_DEPTH = 16
_MAX_KEYS = 100
_LONGEST_TEXT = 2000
_MERGE, _NULL = "tag:yaml.org,2002:merge", "tag:yaml.org,2002:null"
_LOADER = getattr(yaml, "CSafeLoader", yaml.SafeLoader)

_Pairs = dict[str, tuple[yaml.Node, yaml.Node]]


@dataclass(frozen=True)
class Node:
    _path: str
    _node: yaml.Node
    _merged: dict[int, _Pairs]
    """The mappings read so far. Each is merged only once, so nested aliases cannot blow up."""

    @property
    def where(self) -> str:
        return f"{self._path}:{self._node.start_mark.line + 1}"

    @property
    def is_text(self) -> bool:
        return isinstance(self._node, yaml.ScalarNode)

    @property
    def is_list(self) -> bool:
        return isinstance(self._node, yaml.SequenceNode)

    def error(self, message: str) -> UsageError:
        return UsageError(f"{self.where}: {message}")

    def text(self, what: str, longest: int = _LONGEST_TEXT) -> str:
        if not self.is_text:
            raise self.error(f"{what} must be a plain value, not a {'list' if self.is_list else 'mapping'}.")
        if self._node.tag == _NULL:
            raise self.error(f"{what} has no value.")
        if len(text := str(self._node.value).strip()) > longest:
            raise self.error(f"{what} is longer than {longest} characters.")
        return text

    def count(self) -> int:
        return len(self._node.value) if self.is_list else 1

    def items(self, what: str) -> list["Node"]:
        """A list's items. Anything else is a list of one."""
        if not self.count() or self._node.tag == _NULL:
            raise self.error(f"{what} has no value.")
        return [self._child(item) for item in self._node.value] if self.is_list else [self]

    def pairs(self, what: str) -> list[tuple["Node", "Node"]]:
        """A mapping's keys and values, with those that `<<` merges in."""
        return [(self._child(key), self._child(value)) for key, value in self._pairs(what, 0).values()]

    def _pairs(self, what: str, depth: int) -> _Pairs:
        if id(self._node) in self._merged:
            return self._merged[id(self._node)]
        if not isinstance(self._node, yaml.MappingNode):
            raise self.error(f"expected {what}.")
        if depth > _MAX_DEPTH:
            raise self.error(f"`<<` leads in a circle, or more than {_MAX_DEPTH} deep.")
        merged: _Pairs = {}
        own: _Pairs = {}
        for key, value in self._node.value:
            if key.tag == _MERGE and self._child(value).count() <= _MAX_KEYS:
                for other in self._child(value).items("`<<`"):
                    merged = other._pairs("a mapping after `<<`", depth + 1) | merged
            elif (name := self._child(key).text("a key")) in own:
                raise self._child(key).error(f"{name[:80]} is given twice.")
            else:
                own[name] = key, value
            if len(merged) + len(own) > _MAX_KEYS:
                raise self.error(f"a mapping has at most {_MAX_KEYS} keys.")
        return self._merged.setdefault(id(self._node), merged | own)

    def _child(self, node: yaml.Node) -> "Node":
        return Node(self._path, node, self._merged)


def read_yaml(path: str | Path, max_bytes: int) -> Node:
    text = read_text(path, max_bytes).replace("\N{NO-BREAK SPACE}", " ").rstrip("\x1a")
    try:
        _check_depth(text, path)
        root = yaml.compose(text, _LOADER)
    except yaml.MarkedYAMLError as error:
        line = error.problem_mark.line if error.problem_mark else 0
        cause = ", ".join(filter(None, [error.context, error.problem]))
        if error.context_mark and error.context_mark.line != line:
            cause += f" (it starts on line {error.context_mark.line + 1})"
        tabbed = any(row.lstrip(" ").startswith("\t") for row in text.split("\n")[line : line + 1])
        hint = " Indent with spaces, not tabs." * tabbed
        raise UsageError(f"{path}:{line + 1}: this is not YAML: {cause}.{hint}") from None
    except yaml.YAMLError:
        raise UsageError(f"{path} is not a text file: it holds control characters.") from None
    if root is None:
        raise UsageError(f"{path} is empty.")
    return Node(str(path), root, {})


def _check_depth(text: str, path: str | Path) -> None:
    """Refuse deep nesting before PyYAML composes the tree, since that recurses in C."""
    depth = 0
    for event in yaml.parse(text, _LOADER):
        depth += isinstance(event, yaml.CollectionStartEvent) - isinstance(event, yaml.CollectionEndEvent)
        if depth > _MAX_DEPTH:
            line = event.start_mark.line if event.start_mark else 0
            raise UsageError(f"{path}:{line + 1}: nested more than {_MAX_DEPTH} deep.")
