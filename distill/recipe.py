"""The one strict schema, read from YAML and `key=value` overrides. Nothing here imports torch."""

from collections.abc import Iterable, Sequence
from pathlib import Path
from typing import Any, Self, TypeVar

from pydantic import BaseModel, ValidationError, model_validator

from distill import settings as s
from distill.drafters import FAMILIES
from distill.errors import DistillError, nearest
from distill.files import bundled
from distill.objectives.formulas import NEED_TARGET_TEXT, OBJECTIVES, parse
from distill.settings.base import choices
from distill.settings.text import NULLS, read_yaml, scalar

M = TypeVar("M", bound=BaseModel)
BUDGETS = {"train": ("steps", "epochs", "minutes"), "data": ("tokens", "minutes")}
SIZE_LIMIT = 1 << 16  # bytes
TEMPLATE_ARGS = "target.template_args"
BY_ENTRY = (TEMPLATE_ARGS, "data.columns", "eval.columns")  # an override may set one entry of these


class Recipe(s.Settings):
    output: str
    """The run's folder. Default: `runs/<recipe name>`."""
    seed: s.Seed = 0
    """Of generation, training and evaluation."""
    target: s.TargetSettings
    sampling: s.SamplingSettings = s.SamplingSettings()
    data: s.DataSettings = s.DataSettings()
    drafter: s.DrafterSettings = s.DrafterSettings()
    loss: s.LossSettings = s.LossSettings()
    train: s.TrainSettings = s.TrainSettings()
    decoding: s.DecodingSettings = s.DecodingSettings()
    eval: s.EvalSettings = s.EvalSettings()
    export: s.ExportSettings = s.ExportSettings()
    versions: dict[str, str] | None = None
    """Written into a run's `recipe.yaml`, and ignored when that is read."""

    @model_validator(mode="after")
    def _consistent(self) -> Self:
        try:
            terms = parse(self.loss.name)
        except ValueError:
            terms = {}
        if not terms:
            raise DistillError(
                "`loss.name` must be an objective or a sum with positive weights, as in 0.9*kl + 0.1*ce."
            )
        for term in terms:
            _one_of("loss.name", term, OBJECTIVES)
        if self.drafter.family is not None:
            _one_of("drafter.family", self.drafter.family, FAMILIES)
        if len(budgets := [key for key in BUDGETS["train"] if getattr(self.train, key) is not None]) > 1:
            raise DistillError(f"Give one training budget, not train.{' and train.'.join(budgets)}.")
        if self.train.on_policy and (unfit := sorted(NEED_TARGET_TEXT & set(terms))):
            raise DistillError(
                f"`{unfit[0]}` learns from the target's own text, so it cannot go with `train.on_policy`."
            )
        if self.drafter.init and (fixed := [key for key in ("layers", "taps") if getattr(self.drafter, key)]):
            raise DistillError(f"`drafter.{fixed[0]}` cannot change the drafter that `drafter.init` names.")
        return self


def from_options(schema: type[M], name: str, values: dict[str, str | None]) -> M:
    """One section's settings from a command's options, which are read as the overrides of a recipe are."""
    given = (_override(f"{name}.{key}={value}") for key, value in values.items() if value is not None)
    return validate(schema, {key.partition(".")[2]: value for key, value in given})


def load_recipe(name: str | Path, overrides: Sequence[str] = ()) -> Recipe:
    """`name` is a file, or a bundled recipe's name."""
    path = _find(str(name))
    if path.stat().st_size > SIZE_LIMIT:
        raise DistillError(f"{path} is larger than {SIZE_LIMIT:,} bytes, so it is not a recipe.")
    values = read_yaml(path.read_bytes(), str(path)) or {}
    if not isinstance(values, dict):
        raise DistillError(f"{path} should hold keys and values, such as `target: {{model: NAME}}`.")
    _apply(dict(map(_override, overrides)), values)
    values = {key: _present(value) if isinstance(value, dict) else value for key, value in _present(values).items()}
    recipe = validate(Recipe, {"output": f"runs/{path.stem}", "target": {}} | values)
    measuring = recipe.eval.model_copy(update={"columns": recipe.eval.columns or recipe.data.columns})
    return recipe.model_copy(update={"eval": measuring})


def _apply(changes: dict[str, Any], values: dict[str, Any]) -> None:
    for section, budgets in BUDGETS.items():  # an override of one budget replaces the recipe's others
        replaced = any(changes.get(f"{section}.{key}", "") not in NULLS for key in budgets)
        if replaced and isinstance(values.get(section), dict):
            values[section] = {key: value for key, value in values[section].items() if key not in budgets}
    for key, value in changes.items():
        section, dot, field = key.partition(".")
        known = _mapping(values.get(section))
        if (outer := key.rpartition(".")[0]) in BY_ENTRY:
            field, entry = field.split(".")
            value = _mapping(known.get(field)) | {entry: scalar(value) if outer == TEMPLATE_ARGS else value}
        values[section] = known | {field: value} if dot else value


def validate(schema: type[M], values: dict[str, Any]) -> M:
    """Builds settings, or says what is wrong in the user's terms."""
    try:
        return schema.model_validate(values)
    except ValidationError as failure:
        errors = sorted(failure.errors(), key=lambda error: error["type"] != "extra_forbidden")
    error, keys = errors[0], fields(schema)
    place = [str(part) for part in error["loc"]]
    if error["type"] == "extra_forbidden":
        key = ".".join(place)
        same_name = [known for known in keys if known.endswith(f".{place[-1]}")]
        sections = list(schema.model_fields) if isinstance(error["input"], dict) else []
        raise DistillError(f"Unknown key '{key}'. {nearest(key, sections or same_name or keys)}")
    key = ".".join(place[:2]) if ".".join(place[:2]) in keys else place[0]
    if error["type"] == "missing":
        raise DistillError(f"The recipe needs `{key}`.")
    if key not in keys:
        raise DistillError(f"`{key}` is a section: set its keys, such as {next(k for k in keys if k.startswith(key))}.")
    value = error["input"] if isinstance(error["input"], str | int | float) else type(error["input"]).__name__
    reasons = dict.fromkeys(e["msg"].removeprefix("Input ") for e in errors if e["loc"][:2] == error["loc"][:2])
    words = choices(keys[key].annotation)
    hint = f" {nearest(value, words)}" if words else ""
    raise DistillError(f"Invalid value {value!r} for `{key}`: it {', or it '.join(reasons)}.{hint}")


def fields(schema: type[BaseModel]) -> dict[str, Any]:
    """Every setting under its dotted key."""
    found: dict[str, Any] = {}
    for name, field in schema.model_fields.items():
        if isinstance(field.annotation, type) and issubclass(field.annotation, BaseModel):
            found |= {f"{name}.{key}": inner for key, inner in field.annotation.model_fields.items()}
        else:
            found[name] = field
    return found


def _one_of(key: str, value: str, known: Iterable[str]) -> None:
    if value not in known:
        raise DistillError(f"Unknown value '{value}' for `{key}`. {nearest(value, known)} All: {', '.join(known)}.")


def _find(name: str) -> Path:
    known = {path.stem: path for path in bundled("recipes").glob("*.yaml")}
    if (path := Path(name).expanduser()).is_file():
        return path
    if name not in known:
        raise DistillError(f"'{name}' is neither a file nor a bundled recipe. {nearest(path.stem, known)}")
    return known[name]


def _override(text: str) -> tuple[str, Any]:
    key, equals, value = (part.strip() for part in text.partition("="))
    if not equals or not key:
        raise DistillError(f"An override looks like train.steps=100, not '{text}'.")
    if key == TEMPLATE_ARGS and value.startswith("{"):
        return key, read_yaml(f"template_args: {value}", f"The override of {key}")["template_args"]
    is_text = key in (known := fields(Recipe)) and known[key].annotation in (str, str | None)
    return key, read_yaml(value, f"The override of {key}") if value.startswith(("[", "{")) and not is_text else value


def _mapping(value: Any) -> dict[str, Any]:
    return value if isinstance(value, dict) else {}


def _present(values: dict[str, Any]) -> dict[str, Any]:
    """A key set to null takes its default."""
    return {key: value for key, value in values.items() if value not in (None, *NULLS)}
