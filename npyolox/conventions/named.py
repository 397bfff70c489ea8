"""Named conventions and their text form, such as ``megvii,channels=rgb``."""

from __future__ import annotations

import functools
from dataclasses import replace
from typing import TYPE_CHECKING, Any, Literal, TypeVar, get_args, get_origin, get_type_hints

from npyolox._base.arrays import as_choice, as_flag
from npyolox.errors import InputError

if TYPE_CHECKING:
    from _typeshed import DataclassInstance

T = TypeVar("T", bound="DataclassInstance")
_BOOLEANS = {"true": True, "false": False}


class NamedConventions(dict[str, T]):
    """The instances of one frozen dataclass that have names."""

    def __init__(self, kind: str, named: dict[str, T]) -> None:
        super().__init__(named)
        self.kind = kind

    def resolve(self, spec: str | T) -> T:
        """Return the instance that ``name`` or ``name,field=value,...`` stands for."""
        if isinstance(spec, str) and spec in self:
            return self[spec]
        if isinstance(spec, type(next(iter(self.values())))):
            return spec
        name, *changes = str(spec).lower().replace(" ", "").split(",")
        if name not in self:
            raise InputError(f"unknown {self.kind} {spec!r}; choose from {', '.join(self)}")
        chosen = self[name]
        for change in changes:
            field, _, text = change.partition("=")
            if field not in vars(chosen):
                raise InputError(
                    f"a {self.kind} has no {field!r}; it has {', '.join(vars(chosen))}"
                )
            kind = type(getattr(chosen, field))
            try:
                value: Any = _BOOLEANS[text] if kind is bool else kind(text)
            except (KeyError, ValueError):
                raise InputError(f"{field} must be of type {kind.__name__}, got {text!r}") from None
            chosen = replace(chosen, **{field: value})
        return chosen

    def to_text(self, instance: T) -> str:
        """Return the text that resolves to ``instance``: the nearest name, and what differs."""
        spellings = []
        for name, named in self.items():
            changed = (item for item in vars(instance).items() if item not in vars(named).items())
            spellings.append([name, *(f"{field}={value}".lower() for field, value in changed)])
        shortest = min(spellings, key=len)
        return ",".join(shortest)


@functools.cache
def _hints(kind: type) -> dict[str, Any]:
    return get_type_hints(kind)


def check_choices(instance: object) -> None:
    """Refuse a dataclass in which a ``Literal`` or ``bool`` field holds a typo."""
    kind: type = type(instance)
    for name, hint in _hints(kind).items():
        if get_origin(hint) is Literal:
            as_choice(name, getattr(instance, name), get_args(hint))
        elif hint is bool:
            as_flag(name, getattr(instance, name))
