"""Look up a recipe, preset or layout by name, and convert it to and from text.

A recipe holds pre-processing settings, a preset holds post-processing settings, and a layout says
how a model's outputs are arranged. Each is a frozen dataclass, and this module calls an instance of
any of them a *convention*. The text form of a convention is the name of a predefined instance,
optionally followed by the fields that differ from that instance, such as ``megvii,channels=rgb``.
The command line and the metadata of a model both use the text form.
"""

from __future__ import annotations

import functools
from dataclasses import replace
from typing import TYPE_CHECKING, Any, Literal, TypeVar, get_args, get_origin, get_type_hints

from npyolox._base.arrays import as_choice, as_flag
from npyolox.errors import InputError

if TYPE_CHECKING:
    from _typeshed import DataclassInstance

Convention = TypeVar("Convention", bound="DataclassInstance")
_BOOLEANS_BY_TEXT = {"true": True, "false": False}


class NamedConventions(dict[str, Convention]):
    """A dict that maps names to the predefined instances of one frozen dataclass.

    Args:
        noun: The word for an instance in error messages, such as ``recipe``.
        conventions: The predefined instances, by name.
    """

    def __init__(self, noun: str, conventions: dict[str, Convention]) -> None:
        super().__init__(conventions)
        self._noun = noun
        first_convention = next(iter(conventions.values()))
        self._convention_type = type(first_convention)

    def resolve(self, spec: str | Convention) -> Convention:
        """Return the instance for the text ``name`` or ``name,field=value,...``.

        Letter case and spaces in the text are ignored. If ``spec`` is already an instance, it is
        returned unchanged.
        """
        if isinstance(spec, str) and spec in self:
            return self[spec]
        if isinstance(spec, self._convention_type):
            return spec

        name, *overrides = str(spec).lower().replace(" ", "").split(",")
        if name not in self:
            raise InputError(f"unknown {self._noun} {spec!r}; choose from {', '.join(self)}")
        convention = self[name]
        for override in overrides:
            convention = self._apply_override(convention, override)
        return convention

    def to_text(self, convention: Convention) -> str:
        """Return text that `resolve` turns back into ``convention``.

        The text starts with the name of the predefined instance that differs from ``convention`` in
        the fewest fields.
        """
        overrides_by_name = {
            name: _list_overrides(predefined, convention) for name, predefined in self.items()
        }
        closest_name = min(overrides_by_name, key=lambda name: len(overrides_by_name[name]))
        return ",".join([closest_name, *overrides_by_name[closest_name]])

    def _apply_override(self, convention: Convention, override: str) -> Convention:
        """Return a copy of ``convention`` with one ``field=value`` override applied."""
        field, _, value_text = override.partition("=")
        values_by_field = vars(convention)
        if field not in values_by_field:
            field_names = ", ".join(values_by_field)
            raise InputError(f"a {self._noun} has no field {field!r}; the fields are {field_names}")
        field_type = type(values_by_field[field])
        try:
            value = _BOOLEANS_BY_TEXT[value_text] if field_type is bool else field_type(value_text)
        except (KeyError, ValueError):
            raise InputError(
                f"{field} must be of type {field_type.__name__}, got {value_text!r}"
            ) from None
        return replace(convention, **{field: value})


def _list_overrides(base: object, target: object) -> list[str]:
    """Return the ``field=value`` overrides that turn the dataclass ``base`` into ``target``."""
    return [
        f"{field}={value}".lower()
        for field, value in vars(target).items()
        if value != getattr(base, field)
    ]


def check_choices(instance: object) -> None:
    """Raise `InputError` if a ``Literal`` or ``bool`` field of a dataclass has an invalid value."""
    dataclass_type: type = type(instance)
    for field, annotation in _get_field_annotations(dataclass_type).items():
        if get_origin(annotation) is Literal:
            as_choice(field, getattr(instance, field), get_args(annotation))
        elif annotation is bool:
            as_flag(field, getattr(instance, field))


@functools.cache  # Without the cache, every new instance would evaluate the annotations again.
def _get_field_annotations(dataclass_type: type) -> dict[str, Any]:
    return get_type_hints(dataclass_type)
