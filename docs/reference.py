"""Rewrites the table of keys at the end of recipes.md from the schema."""

import json
from pathlib import Path

from distill.recipe import Recipe, fields

PAGE = Path(__file__).with_name("recipes.md")


def page() -> str:
    rows = ["|Key|Default|Meaning|", "|---|---|---|"]
    for key, field in fields(Recipe).items():
        unset = field.is_required() or field.default is None
        default = "" if unset else f"`{json.dumps(field.default)}`".replace('"', "")
        rows.append(f"|`{key}`|{default}|{field.description}|")
    text, marker, _ = PAGE.read_text(encoding="utf-8").partition("-->\n")
    return f"{text}{marker}\n" + "\n".join(rows) + "\n"


if __name__ == "__main__":
    PAGE.write_text(page(), encoding="utf-8")
