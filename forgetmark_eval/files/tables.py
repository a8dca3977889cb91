"""Read users' CSV, JSON Lines and Parquet tables, by column name."""

import csv
import json
from collections.abc import Collection, Iterator, Sequence
from contextlib import contextmanager
from itertools import islice
from pathlib import Path
from typing import Any

import pandas as pd
import pyarrow as pa
from pyarrow import csv as arrow_csv, parquet

from forgetmark_eval.errors import ForgetMarkError, first_line
from forgetmark_eval.files.reading import explaining_read, is_gzip, open_text, read_records

_HEADER_WITHIN = 20
_BLOCK_BYTES = 2**22
# Arrow reads up to 32 blocks ahead, on a thread that has a stack and a heap of its own.
_BLOCKS_AHEAD, _SPARE_BYTES = 40, 2**27
_TIDY_ROW_BYTES = 32
_TEXT = pa.dictionary(pa.int32(), pa.string())
_JSON_ROWS_AT_ONCE, _JSON_ROW_BYTES = 100_000, 512


def read_table(
    path: Path, required: Sequence[str], optional: Sequence[str] = (), *, numbers: Collection[str] = ()
) -> pd.DataFrame:
    """The named columns. Those in `numbers` are floats, NaN where empty. The rest stay text, so 007 and NA survive."""
    with _explaining(path):
        if _is_parquet(path):
            frame = parquet.read_table(
                path, columns=list(_match(parquet.read_schema(path).names, required, optional, str(path)))
            ).to_pandas()
        elif _is_json(head := _head(path)):
            frame = _read_json(path, head, required, optional)
        else:
            frame = _read_csv(path, head, required, optional, numbers)
    return tidy(frame, required, optional, numbers=numbers, source=str(path))


def read_rows(path: Path, names: Sequence[str]) -> list[Any]:
    """Each row with its lists and objects intact. A CSV file's header must have some of the `names`."""
    with _explaining(path):
        if _is_parquet(path):
            return list(parquet.read_table(path).to_pylist())
        if _is_json(head := _head(path)):
            return read_records(path)
        header = [cell.strip() for cell in _find_header(head, names)[2] if cell.strip()]
        if not _match(header, (), names, str(path)):
            raise ForgetMarkError(f"{path} has none of the columns {', '.join(names)}. Name yours with --columns.")
        frame = tidy(_read_csv(path, head, header, (), ()), header, (), numbers=(), source=str(path))
    return list(frame.astype(object).where(frame.notna(), None).to_dict("records"))


@contextmanager
def _explaining(path: Path) -> Iterator[None]:
    with explaining_read(path):
        try:
            yield
        except UnicodeDecodeError:
            raise
        except ValueError as error:
            raise ForgetMarkError(f"Cannot read the table {path}: {first_line(error)}") from None


def _is_parquet(path: Path) -> bool:
    with path.open("rb") as file:
        return file.read(4) == b"PAR1"


def _head(path: Path) -> list[str]:
    with open_text(path) as file:
        return list(islice(file, _HEADER_WITHIN))


def _is_json(head: list[str]) -> bool:
    return "".join(head).lstrip().startswith(("{", "["))


def tidy(
    frame: pd.DataFrame, required: Sequence[str], optional: Sequence[str], *, numbers: Collection[str], source: str
) -> pd.DataFrame:
    """Find columns in any letter case, trim their text, and drop blank rows."""
    names = _match(frame.columns, required, optional, source)
    _require_memory(_SPARE_BYTES + _TIDY_ROW_BYTES * len(frame))
    frame = pd.DataFrame(
        {
            name: _as_numbers(frame[found], name, source) if name in numbers else _as_text(frame[found])
            for found, name in names.items()
        },
        copy=False,
    )
    return frame.dropna(how="all", ignore_index=True) if frame.iloc[:, 0].hasnans else frame


def _match(columns: Collection[str], required: Sequence[str], optional: Sequence[str], source: str) -> dict[str, str]:
    wanted = {name.strip().casefold(): name for name in (*required, *optional)}
    found = [(column, wanted[key]) for column in columns if (key := str(column).strip().casefold()) in wanted]
    names = [name for _, name in found]
    if missing := [name for name in required if name not in names]:
        raise ForgetMarkError(f"{source} has no column {missing[0]!r}. It needs {', '.join(required)}.")
    if twice := [name for name in names if names.count(name) > 1]:
        raise ForgetMarkError(f"{source} has two columns called {twice[0]!r}. Remove one.")
    return dict(found)


def _find_header(head: list[str], names: Sequence[str]) -> tuple[int, str, list[str]]:
    """The line and the delimiter that show the most of the `names`, with that line's cells."""
    wanted = {name.strip().casefold() for name in names}
    lines = [line[: csv.field_size_limit() - 1] for line in head or [""]]
    readings = [
        (row, delimiter, next(csv.reader([line], delimiter=delimiter, skipinitialspace=True), []))
        for row, line in enumerate(lines)
        for delimiter in ",;\t"
    ]
    return max(readings, key=lambda one: len(wanted & {cell.strip().casefold() for cell in one[2]}))


def _read_csv(
    path: Path, head: list[str], required: Sequence[str], optional: Sequence[str], numbers: Collection[str]
) -> pd.DataFrame:
    row, delimiter, header = _find_header(head, required)
    names = _match(header, required, optional, str(path))
    columns = [names.get(cell, f" {place}") for place, cell in enumerate(header)]
    uneven, pool = list[str](), pa.system_memory_pool()

    def skip_if_blank(line: arrow_csv.InvalidRow) -> str:
        if line.text.strip(delimiter + " \t\r"):
            uneven.append("more" if line.actual_columns > line.expected_columns else "fewer")
        return "error" if uneven else "skip"

    def read(number_type: pa.DataType) -> pd.DataFrame:
        types = {name: number_type if name in numbers else _TEXT for name in names.values()}
        room = _SPARE_BYTES + _BLOCKS_AHEAD * min(path.stat().st_size, _BLOCK_BYTES)
        _require_memory(room)
        with arrow_csv.open_csv(
            pa.input_stream(pa.OSFile(str(path), memory_pool=pool), "gzip" if is_gzip(path) else None),
            arrow_csv.ReadOptions(use_threads=False, skip_rows=row + 1, column_names=columns, block_size=_BLOCK_BYTES),
            arrow_csv.ParseOptions(delimiter=delimiter, newlines_in_values=True, invalid_row_handler=skip_if_blank),
            arrow_csv.ConvertOptions(column_types=types, include_columns=list(types), null_values=[""]),
            pool,
        ) as reader:
            batches = []
            for batch in reader:
                batches.append(batch)
                _require_memory(room)
            table = pa.Table.from_batches(batches, reader.schema)
        del batches
        _require_memory(room + table.nbytes)
        return table.to_pandas(pool, use_threads=False, split_blocks=True, self_destruct=True)

    if not any(line.strip() for line in head[row + 1 :]) and len(head) < _HEADER_WITHIN:
        return pd.DataFrame(columns=list(names.values()))
    try:
        return read(pa.float64())
    except pa.ArrowInvalid:
        if uneven:
            raise ValueError(f"a row has {uneven[0]} cells than the header. Quote any cell with a comma.") from None
        return read(pa.string())  # Decimal commas, perhaps.


def _require_memory(size: int) -> None:
    """Raise MemoryError while there is still room. When Arrow itself runs out, it aborts or hangs."""
    bytes(size)  # Never touched, so it costs no time.


def _read_json(path: Path, head: list[str], required: Sequence[str], optional: Sequence[str]) -> pd.DataFrame:
    def part(records: list[object]) -> pd.DataFrame:
        if not all(isinstance(record, dict) for record in records):
            raise ValueError("each of its rows must be a JSON object.")
        _require_memory(_SPARE_BYTES + _JSON_ROW_BYTES * len(records))
        frame = pd.DataFrame(records, dtype=object)
        names = _match(frame.columns, required, optional, str(path))
        return frame[list(names)].astype("str").rename(columns=names)

    with open_text(path) as file:
        if "".join(head).lstrip().startswith("["):
            return part(json.load(file))
        records = (_parse_line(line, number) for number, line in enumerate(file, start=1) if line.strip())
        return pd.concat(map(part, iter(lambda: list(islice(records, _JSON_ROWS_AT_ONCE)), [])))


def _parse_line(line: str, number: int) -> object:
    try:
        return json.loads(line)
    except json.JSONDecodeError:
        raise ValueError(f"line {number} is not valid JSON. It may be truncated.") from None
    except ValueError:
        raise ValueError(f"line {number} has a number that is too large.") from None


def _as_text(column: pd.Series) -> pd.Categorical:
    values = column.astype("category").array
    trimmed = values.categories.astype("str").str.strip()
    codes, names = pd.factorize(trimmed.where(trimmed != ""))
    if len(names) == len(trimmed):
        return values.rename_categories(names)
    return pd.Categorical.from_codes(pd.api.extensions.take(codes, values.codes, allow_fill=True, fill_value=-1), names)


def _as_numbers(column: pd.Series, name: str, source: str) -> pd.api.extensions.ExtensionArray:
    try:
        if not pd.api.types.is_numeric_dtype(column):
            column = column.astype("str").str.strip().str.replace(",", ".").str.replace("\u2212", "-")
            column = column.where(column != "")
        return column.astype(float).array
    except (OverflowError, ValueError) as error:
        raise ForgetMarkError(f"{source}: the column {name!r} must hold numbers ({first_line(error)}).") from None
