"""A plugin's part of the strategy."""

from __future__ import annotations

from collections.abc import Iterable, Iterator, Mapping
from typing import Any, ClassVar, Self, get_args

from pydantic import BaseModel, ByteSize, ConfigDict, ValidationError, ValidationInfo, field_validator

from meshpass.errors import StrategyError, suggest

__all__ = ["ByteSize", "Options", "Section"]


class Options(BaseModel):
    """Validated settings whose errors name the key and suggest a fix."""

    model_config = ConfigDict(
        extra="forbid", validate_assignment=True, validate_default=True, use_attribute_docstrings=True
    )

    name: ClassVar[str] = ""

    @field_validator("*", mode="before")
    @classmethod
    def _as_people_write(cls, value: Any, info: ValidationInfo) -> Any:
        """An empty key means its default, choices match in any case or quoted, and a truth value is no number."""
        field = cls.model_fields[info.field_name or ""]
        types = list(_types_in(field.annotation))
        if value is None and type(None) not in (field.annotation, *get_args(field.annotation)):
            return field.get_default(call_default_factory=True)
        if isinstance(value, str):
            choices = {str(choice).lower(): choice for choice in types if isinstance(choice, str | int)}
            return choices.get(value.strip().lower(), value)
        numbers = value.values() if isinstance(value, Mapping) else [value]
        is_numeric = any(one in (int, float) or type(one) is int for one in types)
        if bool not in types and is_numeric and any(isinstance(n, bool) for n in numbers):
            raise ValueError("Give a number")
        return value

    @classmethod
    def read(cls, given: Mapping[str, Any]) -> Self:
        """Validate the user's settings."""
        try:
            options = cls.model_validate(dict(given))
        except ValidationError as error:
            raise cls._explain(error) from None
        # An empty key asks for nothing, not even for the default.
        options.model_fields_set.difference_update(key for key in given if given[key] is None and key != "enable")
        return options

    def given(self) -> dict[str, Any]:
        """The fields that were set, or changed in place, in a form that `read` takes."""
        return self.model_dump(mode="json", exclude_unset=True) | self.model_dump(mode="json", exclude_defaults=True)

    @classmethod
    def _explain(cls, error: ValidationError) -> StrategyError:
        problem = error.errors()[0]
        key = ".".join(str(part) for part in (cls.name, *problem["loc"]) if part != "")
        if problem["type"] in ("extra_forbidden", "no_such_attribute"):
            return unknown_key(key, cls.model_fields)
        reason = problem["msg"].removeprefix("Value error, ").rstrip(".")
        if problem["type"] == "literal_error":
            choices = _types_in(cls.model_fields[str(problem["loc"][0])].annotation)
            reason = (
                suggest(str(problem["input"]), (str(c) for c in choices if isinstance(c, str | int)))
                if isinstance(problem["input"], str)
                else reason
            )
        reason += "" if reason.endswith(("?", ".")) else "."
        if not problem["loc"]:
            return StrategyError(f"{key}: {reason}")
        return StrategyError(f"{key} is {problem['input']!r}.\n  {reason}")

    def __setattr__(self, key: str, value: Any) -> None:
        try:
            super().__setattr__(key, value)
        except ValidationError as error:
            raise self._explain(error) from None


def _types_in(annotation: Any) -> Iterator[Any]:
    """The types and literal values that an annotation mentions."""
    yield annotation
    for argument in get_args(annotation):
        yield from _types_in(argument)


def unknown_key(key: str, known: Iterable[str]) -> StrategyError:
    """The error for a misspelt key."""
    return StrategyError(f"The strategy has no key {key!r}.\n  {suggest(key.rpartition('.')[2], known)}")


class Section(Options):
    """Subclass this with a `name` and pydantic fields, all with defaults.

    Writing a section, or setting a field of it, turns it on unless `enable` was set to false.
    Declare `enable: bool = True` to be on as soon as the plugin is installed.
    Declare `approximates = True` if it changes results by far more than half precision does. `verify` then checks the
    rest of the strategy without it first.
    """

    approximates: ClassVar[bool] = False

    enable: bool = False
    """Whether the plugin is on."""

    def __setattr__(self, key: str, value: Any) -> None:
        super().__setattr__(key, value)
        if "enable" not in self.model_fields_set:
            super().__setattr__("enable", True)
