"""The features and targets of a dataset. A test table is read with the training table's schema."""

import re
from typing import Any, NamedTuple

import numpy as np
import pandas as pd

from sgdsweep.arrays import Bools, Floats, Ints
from sgdsweep.problem.spectra import Dataset
from sgdsweep.problem.tables.columns import Columns
from sgdsweep.problem.tables.formats import parse_table
from sgdsweep.problem.tables.remedies import Remedy, TableError
from sgdsweep.spec.base import format_toml, suggest_option, to_list

MAX_COLUMNS = 10_000
_BLOCK_ROWS = 1024  # transposed at a time, so that the copy stays in the cache
_IDENTIFIER = re.compile(
    r"(?i:(.*[ _.-])?(id|index)|row.?names?|__index_level_\d+__|unnamed: 0)|.*[a-z]I[dD]"
)


class SampleTable(NamedTuple):
    features: Floats  # (row_count, feature_count)
    targets: Floats | None  # (row_count,), or (row_count, target_count) for a list of targets
    class_names: list[str]  # if the target has over two categories; `targets` are their indices
    description: str = ""
    test: SampleTable | None = None


def extract_samples(table: Columns, spec: Dataset) -> SampleTable:
    """Convert `table`, and read the test table of `spec` if it has one. Raises ValueError."""
    schema = _Schema(table, spec)
    samples = schema.encode_table(table)
    if not spec.test_spec:
        return samples
    try:
        test_table = parse_table(spec.test_spec).align_to(table, schema.used)
        return samples._replace(test=schema.encode_table(test_table))
    except (ValueError, OSError) as error:
        # Keys apply to both tables, so one that skips lines would delete training rows.
        remedies = (each for each in getattr(error, "remedies", ()) if "skip" not in each.key)
        raise TableError(f"the test table: {error}", *remedies) from None


class _Schema:
    """The role of each column, and the categories of the first table that is encoded."""

    def __init__(self, table: Columns, spec: Dataset) -> None:
        def find_columns(key: str) -> list[int]:
            keys = () if getattr(spec, key) is None else to_list(getattr(spec, key))
            return list(dict.fromkeys(table.find_index(key, each) for each in keys))

        self._training, self._spec, self._kept = table, spec, find_columns("keep")
        self._targets, self._one_hot = find_columns("target"), find_columns("one_hot")
        self._dropped, selected = find_columns("drop"), find_columns("columns")
        if set(self._targets) & {*self._one_hot, *self._dropped, *selected}:
            raise ValueError("the target is also among columns, drop or one_hot; remove it there")
        excluded = {*self._targets, *self._one_hot, *self._dropped}
        self._numeric = [c for c in selected or range(table.count) if c not in excluded]
        self._label = [c for c in self._targets if spec.positive or table.is_categorical(c)]
        if self._label and len(self._targets) > 1:
            raise ValueError("a list of targets needs columns of numbers, and no key positive")
        self.used = [*self._targets, *self._numeric, *self._one_hot]
        self._categories: dict[int, Any] = {}  # the numeric value of each category, by its text
        self._check_features()

    def _propose_dropping(self, columns: list[int], effect: str) -> list[Remedy]:
        if set(columns) & {*self._targets, *self._one_hot}:
            return []
        if self._spec.columns:
            remaining = set(self._numeric) - set(columns)
            return [Remedy("columns", self._training.get_keys(remaining), effect)] * bool(remaining)
        return [Remedy("drop", self._training.get_keys([*self._dropped, *columns]), effect)]

    def _check_features(self) -> None:
        """Refuse columns of categories and row identifiers, unless a key gives their role."""
        table, get_keys = self._training, self._training.get_keys
        texts = [column for column in self._numeric if table.is_categorical(column)]
        unchecked = set() if self._spec.columns else set(self._numeric) - {*self._kept, *texts}
        named = {c for c in unchecked if _IDENTIFIER.fullmatch(str(table.get_key(c)))}
        counters = [c for c in unchecked if c in named or table.is_row_counter(c)]
        faults, remedies = [], self._propose_dropping([*texts, *counters], "leaves them out")
        if texts:
            keys, example = format_toml(get_keys(texts)), table.get_text_example(texts[0])
            faults.append(f"the columns {keys} hold categories, such as {example!r:.40}")
            remedies.append(Remedy("one_hot", get_keys(self._one_hot + texts), "encodes them"))
        if counters:
            keys = format_toml(get_keys(counters))
            faults.append(f"the columns {keys} may only count or name the rows")
            remedies.append(Remedy("keep", get_keys(self._kept + counters), "makes them features"))
        if faults:
            raise TableError(" and ".join(faults), *remedies, lines=table.lines)

    def _select_rows(self, table: Columns, texts: dict[int, Any]) -> Bools:
        """Return a mask of the rows that have every value. `texts` are the categorical columns."""
        numeric = [column for column in self.used if column not in texts]
        for column in numeric:
            table.check_numbers(column, *self._propose_dropping([column], "leaves out the column"))
        masks = {column: np.isnan(table.get_values(column)) for column in numeric}
        masks |= {column: text.isna().to_numpy() for column, text in texts.items()}
        masks = {column: mask for column, mask in masks.items() if mask.any()}
        is_complete: Bools = ~np.any([np.zeros(table.row_count, bool), *masks.values()], axis=0)
        for column in masks if self._spec.missing != "drop" else ():
            remedies = self._propose_dropping(list(masks), "leaves out such columns")
            if is_complete.mean() >= 0.5:
                remedies.insert(0, Remedy("missing", "drop", "leaves out such rows"))
            cell = table.locate_cell(masks[column].argmax(), column)
            raise TableError(f"{cell} is empty or marked as missing", *remedies, lines=table.lines)
        if is_complete.sum() < 2:
            raise ValueError("fewer than two rows have every value; drop columns that lack them")
        table.check_end_rows(numeric)
        return is_complete

    def _encode_categories(self, table: Columns, column: int, texts: Any) -> Ints:
        """Return each cell's category index. In a test table, 2 also matches 2.0."""
        values = pd.Series(table.get_values(column)[texts.index], texts.index)
        known = self._categories.setdefault(column, values.groupby(texts).first())
        by_value = known.reset_index(drop=True).dropna().drop_duplicates(keep=False)
        fallback = values.map(pd.Series(by_value.index, by_value.array)).fillna(-1).to_numpy(int)
        codes = known.index.get_indexer(texts)
        codes = np.where(codes < 0, fallback, codes)
        for row in texts.index[codes < 0][:1]:
            raise ValueError(
                f"{table.locate_cell(row, column)} holds {texts[row]!r:.40}, which the training "
                f"table does not have; it has {format_toml(list(known.index)):.200}"
            )
        return np.asarray(codes)

    def _check_spellings(self, column: int) -> None:
        """Refuse categories that may be one category in two spellings, as Berg and BERG may."""
        names = self._categories[column].index
        folded = names.str.normalize("NFKC").str.casefold().str.rstrip(".")
        for name in folded[folded.duplicated()][:1]:
            key, spellings = self._training.get_key(column), list(names[folded == name])
            remedy = Remedy("keep", self._training.get_keys([*self._kept, column]), "allows that")
            raise TableError(f"column {key!r} has the similar categories {spellings!r:.80}", remedy)

    def _get_positive_labels(self, known: Any) -> Bools | None:
        """Return a mask of the labels that count as 1, or None for over two classes."""
        names, folded = list(known.index), known.index.str.casefold().to_numpy()
        ignores_case = len(names) > 2 == len(set(folded))  # as in yes, Yes and no
        if not self._spec.positive and not ignores_case and len(names) != 2:
            return None
        is_positive = np.zeros(len(names), bool)
        for label in self._spec.positive or [max(folded if ignores_case else names)]:
            matches = known.to_numpy() == label
            if isinstance(label, str):
                matches = folded == label.casefold() if ignores_case else known.index == label
            if not matches.any():
                suggestion = suggest_option(label, names)
                raise ValueError(f"positive: no label is {label!r}; {suggestion:.200}")
            is_positive |= matches
        return is_positive

    def encode_table(self, table: Columns) -> SampleTable:
        texts = {column: table.get_categories(column) for column in (*self._one_hot, *self._label)}
        is_complete = self._select_rows(table, texts)
        rows, row_count = slice(None) if is_complete.all() else is_complete, int(is_complete.sum())
        codes = {c: self._encode_categories(table, c, text[rows]) for c, text in texts.items()}
        for column in set(self._one_hot) - set(self._kept):
            self._check_spellings(column)
        count = len(self._numeric) + sum(self._categories[c].size for c in self._one_hot)
        if not 1 <= count <= MAX_COLUMNS:
            raise ValueError(f"{count:,} feature columns; from 1 to {MAX_COLUMNS:,} are supported")
        columns = [table.get_values(column)[rows] for column in self._numeric]
        columns += [codes[c] == i for c in self._one_hot for i in range(self._categories[c].size)]
        features = np.empty((row_count, count))
        for start in range(0, row_count, _BLOCK_ROWS):
            block = slice(start, start + _BLOCK_ROWS)
            features[block] = np.array([column[block] for column in columns]).T

        header, (first, last) = "below a" if table.names else "with no", table.row_numbers[[0, -1]]
        span = f" (lines {first:,} to {last:,}, {header} header)" if table.lines else ""
        parts = [f"{row_count:,} rows{span}", f"{count:,} feature columns"]
        parts += [f"target {table.get_key(column)!r}" for column in self._targets]
        vectors, class_names = [table.get_values(column)[rows] for column in self._targets], []
        for column in self._label:
            known = self._categories[column]
            if (is_positive := self._get_positive_labels(known)) is None:
                vectors, class_names = [codes[column].astype(float)], list(known.index)
                parts[-1] += f" ({len(class_names):,} classes)"
            else:
                vectors = [is_positive[codes[column]].astype(float)]
                parts[-1] += f" (1 for {format_toml(list(known.index[is_positive])):.100})"
        if unused := set(range(table.count)) - set(self.used):
            parts.append(f"dropped the columns {format_toml(table.get_keys(unused)):.200}")
        if row_count < table.row_count:
            parts.append(f"dropped {table.row_count - row_count:,} rows with missing values")
        targets = np.column_stack(vectors) if len(vectors) > 1 else next(iter(vectors), None)
        return SampleTable(features, targets, class_names, ", ".join(parts))
