"""The building blocks of a spec: strict tables, named choices and checked numbers."""

import difflib
import hashlib
import itertools
import json
from collections.abc import Iterable, Mapping
from typing import Annotated, Any, ClassVar, TypeVar

import numpy as np
from pydantic import AfterValidator, BaseModel, BeforeValidator, ConfigDict, Field, model_validator


def suggest_option(word: object, options: Iterable[str]) -> str:
    """Return the end of an error message for a `word` that is not among `options`.

    Example:
        >>> suggest_option("adma", ["adam", "sgd"])
        "did you mean 'adam'?"
    """
    known = list(options)
    close = difflib.get_close_matches(str(word), known, n=1)
    return f"did you mean {close[0]!r}?" if close else f"use one of {', '.join(known)}"


def format_toml(value: Any) -> str:
    """Return a string, a number or a list of them as TOML text."""
    return json.dumps(value, ensure_ascii=False)


def to_plain_value(value: Any) -> Any:
    """Convert NumPy values, tuples and ranges to the types that a TOML parser returns."""
    if hasattr(value, "tolist"):
        return value.tolist()
    is_sequence = isinstance(value, list | tuple | range) and not hasattr(value, "_fields")
    return [to_plain_value(item) for item in value] if is_sequence else value


def to_list(axis: Any) -> list[Any]:
    """Return `axis` if it is a list, and otherwise a list with that one value."""
    return axis if isinstance(axis, list) else [axis]


def normalize_keys(table: Mapping[Any, Any]) -> dict[str, Any]:
    """Return `table` with lower-case keys and plain values. Raises ValueError if two keys clash."""
    # A table of data may be large, and stays as it is.
    folded = {
        str(k).lower(): v if k in ("data", "test_data") else to_plain_value(v)
        for k, v in table.items()
    }
    if len(folded) < len(table):
        raise ValueError("a key is given twice, in different letter case; keep one")
    return folded


def _to_integer(value: Any) -> Any:
    return int(value) if isinstance(value, float) and value.is_integer() else value


def round_significant(value: float) -> float:
    """Round to twelve significant digits, so that `.sel(gamma=0.3)` finds 0.1 + 0.2."""
    return float(f"{value:.12g}") + 0.0


def make_word_validator(words: Iterable[str]) -> BeforeValidator:
    """Return a pydantic validator that accepts any of `words`, in any letter case."""

    def validate_word(word: Any) -> str:
        if str(word).lower() not in words:
            raise ValueError(f"{word!r} is unknown; {suggest_option(word, words)}")
        return str(word).lower()

    return BeforeValidator(validate_word)


MAX_ARRAY_LENGTH = 10**6  # values of an array in a spec, which the store keeps as text
AcceptsWholeFloat = BeforeValidator(_to_integer)
Lowercased = BeforeValidator(lambda word: word.lower() if isinstance(word, str) else word)
AcceptsScalar = BeforeValidator(lambda value: value if isinstance(value, list) else [value])


def _check_rectangular(values: list[Any]) -> list[Any]:
    lengths = {len(row) for row in values if isinstance(row, list)}
    if len(lengths) > 1 or 0 in lengths or len(values) * max(lengths, default=1) > MAX_ARRAY_LENGTH:
        raise ValueError(
            f"the rows need one length above 0, and at most {MAX_ARRAY_LENGTH:,} numbers in all"
        )
    return values


VectorOrMatrix = Annotated[
    list[float] | list[list[float]],
    Field(min_length=1),
    AcceptsScalar,
    AfterValidator(_check_rectangular),
]
Positive = Annotated[float, Field(gt=0, le=1e100)]
NonNegative = Annotated[float, Field(ge=0, le=1e100)]
Fraction = Annotated[float, Field(ge=0, le=1)]
_Entry = TypeVar("_Entry")
NonEmptyList = Annotated[list[_Entry], Field(min_length=1), AcceptsScalar]  # or a single entry


class SpecTable(BaseModel):
    """A TOML table that refuses unknown keys, NaN, and text in place of numbers."""

    model_config = ConfigDict(frozen=True, strict=True, allow_inf_nan=False, defer_build=True)

    @model_validator(mode="before")
    @classmethod
    def _check_keys(cls, table: Any) -> Any:
        if not isinstance(table, Mapping):
            return table
        folded = normalize_keys(table)
        for key in folded:
            if key not in cls.get_keys():
                raise ValueError(f"unknown key {key!r}; {cls.suggest_key(key)}")
        return folded

    @classmethod
    def suggest_key(cls, key: str) -> str:
        """Return the end of the error message for the unknown `key`."""
        return suggest_option(key, cls.get_keys())

    @classmethod
    def get_keys(cls) -> list[str]:
        """Return the keys that the table accepts."""
        return [field.alias or name for name, field in cls.model_fields.items()]


class Choice(SpecTable):
    """One value of a categorical axis. The fields of a subclass are its keys in a spec.

    Attributes:
        kind: The name under which a spec selects the subclass.
        name: The label in results. By default it is made of the kind and the given keys.

    Example:
        >>> class Ridge(Choice):
        ...     kind = "ridge"
        ...     strength: Positive = 1.0
        >>> Ridge(strength=2.0).get_identity()
        {'kind': 'ridge', 'strength': 2.0}
    """

    kind: ClassVar[str]
    accepts_bare_array: ClassVar[bool] = False  # whether a bare list of numbers means its `values`
    unlabelled_keys: ClassVar[frozenset[str]] = frozenset()  # in a label only if they are swept
    name: Annotated[str, Field(min_length=1, max_length=200)] = ""

    def __hash__(self) -> int:
        return hash((self.kind, self.name))

    @property
    def label(self) -> str:
        return self.name or self.kind

    @classmethod
    def has_list_value(cls, key: str) -> bool:
        """Return whether a list under `key` is one value, and not a sweep over its entries."""
        return key in cls.model_fields and "list[" in str(cls.model_fields[key].annotation)

    def get_identity(self) -> dict[str, Any]:
        """Return what results depend on. Defaults are omitted, so a new key changes nothing."""
        return {"kind": self.kind} | self.model_dump(exclude={"name"}, exclude_defaults=True)

    def to_table(self) -> dict[str, Any]:
        """Return the table that a store keeps, with the defaults written out."""
        return {"kind": self.kind} | self.model_dump(exclude_none=True) | {"name": self.label}


class Entry:
    """A value of a grid that brings its own kind, as a user's function does."""

    def get_kind_and_table(self) -> tuple[type[Choice], dict[str, Any]]:
        """Return the class of this entry's choices, and the keys to create them with."""
        raise NotImplementedError


_KIND_REMEDIES = {"adamw": 'the optimizer "adam" with the grid\'s weight_decay is AdamW'}
_MAX_LABEL_VALUE_LENGTH = 185  # characters in a label; a longer list is shown by its hash


def _format_value(value: Any) -> str:
    text = str(value)
    if isinstance(value, list) and len(text) > _MAX_LABEL_VALUE_LENGTH:
        return "#" + hashlib.sha256(text.encode()).hexdigest()[:8]
    return text


def is_array(entry: Any) -> bool:
    """Return whether `entry` is a non-empty list of numbers."""
    return isinstance(entry, list) and bool(entry) and type(entry[0]) in (int, float)


def _parse_entry(
    entry: Any, kinds: Mapping[str, type[Choice]]
) -> tuple[type[Choice], dict[str, Any]]:
    if isinstance(entry, Entry):
        kind, table = entry.get_kind_and_table()
        # It has to descend from what all of this axis's kinds descend from.
        common = set.intersection(*(set(known.__mro__) for known in kinds.values()))
        if not common <= set(kind.__mro__):
            raise ValueError(f"{entry!r} is for another axis")
        return kind, normalize_keys({key: to_plain_value(value) for key, value in table.items()})
    of_array = next((kind for kind in kinds.values() if kind.accepts_bare_array), None)
    if of_array and is_array(entry):
        return of_array, {"values": entry}
    if type(entry).__module__.startswith("optax."):
        raise ValueError(
            "this Optax transformation has a fixed learning rate; wrap the function that made it, "
            "as in sgdsweep.wrap_optax(optax.adam, b2=0.99), and give the step size in the grid"
        )
    if callable(entry) and (module := str(getattr(entry, "__module__", ""))).startswith("optax."):
        package = "optax.contrib" if module.startswith("optax.contrib") else "optax"
        raise ValueError(f"write sgdsweep.wrap_optax({package}.{entry.__name__})")
    if callable(entry):
        raise ValueError(f"{entry!r:.60} needs a decorator, such as @sgdsweep.optimizer")
    if not isinstance(entry, str | Mapping):
        raise ValueError(
            f"{entry!r:.60} is neither a kind nor a table; {suggest_option(entry, kinds)}"
        )
    table = {"kind": entry} if isinstance(entry, str) else normalize_keys(entry)
    if "kind" not in table:
        raise ValueError(f"the table has no 'kind'; {suggest_option('', kinds)}")
    name = str(table.pop("kind")).lower()
    if "digest" in table:
        raise ValueError(
            f"{name!r} is a Python function, and a spec never runs code; pass the function"
        )
    if name not in kinds:
        remedy = _KIND_REMEDIES.get(name) or suggest_option(name, kinds)
        raise ValueError(f"unknown kind {name!r}; {remedy}")
    return kinds[name], table


def expand_choice(entry: Any, classes: Iterable[type[Choice]], context: Any = None) -> list[Choice]:
    """Return the choices that one entry of an axis stands for.

    Args:
        entry: A kind's name, a table, an array, a `Choice` or an `Entry`. In a table, a list in
            place of a number gives one choice for each of its values.
        classes: The kinds of the axis.
        context: The validation context, with the directory of the spec.

    Raises:
        ValueError: The kind is unknown, or a key is invalid.
    """
    kinds = {kind.kind: kind for kind in classes}
    if isinstance(entry, Choice):
        if type(entry) not in kinds.values():  # a store could not tell it from the kind it extends
            raise ValueError(
                f"{type(entry).__name__} is not one of sgdsweep's own kinds; define an optimizer "
                "with @sgdsweep.optimizer or @sgdsweep.linear_optimizer"
            )
        return [entry]
    kind, table = _parse_entry(entry, kinds)
    name = table.pop("name", None)
    lists = [key for key, value in table.items() if isinstance(value, list)]
    swept = [key for key in lists if not kind.has_list_value(key)]
    for key in swept:
        if not table[key]:
            raise ValueError(f"{key} is an empty list; give at least one value")
    if np.prod([len(table[key]) for key in swept], dtype=float) > 10_000:
        raise ValueError("the lists expand to over 10,000 choices; shorten them")
    choices = []
    for values in itertools.product(*(table[key] for key in swept)):
        parameters = table | dict(zip(swept, values, strict=True))
        labelled = [key for key in parameters if key not in kind.unlabelled_keys or key in swept]
        keys = labelled if name is None else swept
        shown = ", ".join(f"{key}={_format_value(parameters[key])}" for key in keys)
        stem = kind.kind if name is None else name
        label = f"{stem}({shown})" if shown else stem
        if name is None and len(label) > 200:
            raise ValueError(f"the label of this {kind.kind} would be too long; give it a name")
        choices.append(kind.model_validate(parameters | {"name": label}, context=context))
    return choices
