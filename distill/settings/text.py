"""YAML whose values stay text until the schema types them."""

import re
from typing import Any

import yaml

from distill.errors import DistillError

NULLS = ("", "~", "null", "Null", "NULL")
TRUTHS = {"true": True, "yes": True, "on": True, "false": False, "no": False, "off": False}


def scalar(value: Any) -> Any:
    """What an unquoted word means to a chat template, which has no schema: `false` as text would be true."""
    if not isinstance(value, str):
        return value
    if re.fullmatch(r"-?(0|[1-9]\d{0,17})(\.\d+)?", value):
        return float(value) if "." in value else int(value)
    return None if value in NULLS else TRUTHS.get(value.lower(), value)


class _Loader(yaml.BaseLoader):
    """Reads every scalar as text, for the schema to type: `007` may be a folder and `1e-3` is a number."""

    def construct_mapping(self, node: Any, deep: bool = False) -> Any:
        mapping = super().construct_mapping(node, deep)
        if len(mapping) < len(node.value):
            keys = [key.value for key, _ in node.value]
            raise yaml.YAMLError(f"the key '{max(keys, key=keys.count)}' is given twice")
        return mapping | {
            key.value: self._typed(value, set()) for key, value in node.value if key.value == "template_args"
        }

    def _typed(self, node: Any, seen: set[Any]) -> Any:
        if node in seen:
            raise yaml.YAMLError("`template_args` takes no aliases")
        seen.add(node)
        if isinstance(node, yaml.MappingNode):
            return {key.value: self._typed(value, seen) for key, value in node.value}
        if isinstance(node, yaml.SequenceNode):
            return [self._typed(item, seen) for item in node.value]
        return node.value if node.style else scalar(node.value)


def read_yaml(text: str | bytes, what: str) -> Any:
    try:
        return yaml.load(text, _Loader)
    except (yaml.YAMLError, RecursionError) as error:
        pasted = "\xa0".encode() in text if isinstance(text, bytes) else "\xa0" in text
        hint = ". It holds a no-break space, which YAML does not take for a space." * pasted
        raise DistillError(f"{what} is not valid YAML: {' '.join(str(error).split())}{hint}") from None
