"""What all sections share."""

from typing import Annotated, Any, Literal, get_args, get_origin

from pydantic import BaseModel, BeforeValidator, ConfigDict, Field, ValidationInfo, field_validator

Count = Annotated[int, Field(ge=1)]
Positive = Annotated[float, Field(gt=0)]
Seed = Annotated[int, Field(ge=0, lt=2**63)]
OneOrMore = BeforeValidator(lambda value: [value] if isinstance(value, str) else value)
Columns = dict[str, Annotated[list[str], OneOrMore]]


class Settings(BaseModel):
    model_config = ConfigDict(extra="forbid", frozen=True, allow_inf_nan=False, use_attribute_docstrings=True)

    @field_validator("*", mode="before")
    @classmethod
    def _any_case(cls, value: Any, info: ValidationInfo) -> Any:
        """The letter case of a choice means nothing."""
        return _lower(value) if choices(cls.model_fields[str(info.field_name)].annotation) else value


def choices(annotation: Any) -> list[str]:
    """The literal values that a type allows."""
    if get_origin(annotation) is Literal:
        return list(get_args(annotation))
    return [word for part in get_args(annotation) for word in choices(part)]


def _lower(value: Any) -> Any:
    if isinstance(value, list):
        return list(map(_lower, value))
    return value.lower() if isinstance(value, str) else value
