"""The validation of the columns that say where in its archive each member lies."""

import pyarrow as pa
import pyarrow.compute as pc

from s3stream.errors import BadIndexError, printable
from s3stream.index import schema
from s3stream.index.schema import MEMBER_COLUMNS, PLAIN, ROW_GROUP, ZIP, pair_column, refuse_rows

# These columns are filled for one packing only, so a table without such rows may lack them.
_PACKING_OF = {"crc32": ZIP, "parquet_row": ROW_GROUP}
# Users have columns of their own called `offset` or `archive`, but not two of these.
_DISTINCTIVE_COLUMNS = ("archive_size", "packing", "parquet_row")


def complete_columns(table: pa.Table, member_keys: list[str], subject: str) -> pa.Table:
    """Add the optional member columns that `table` lacks, and raise if it has lost a required one.

    `member_keys` holds the key columns that name archive members, according to the table's metadata.
    """
    names = table.column_names
    for pair in ["", *schema.pair_names(names)]:
        distinctive = sum(pair_column(pair, role) in names for role in _DISTINCTIVE_COLUMNS)
        if distinctive < 2 and pair_column(pair, "key") not in member_keys:
            continue
        for role, dtype in MEMBER_COLUMNS.items():
            if (name := pair_column(pair, role)) in names:
                continue
            if role not in _PACKING_OF:
                raise BadIndexError(
                    f"{subject} lists members of archives, but has no column named '{printable(name)}'. "
                    f"Keep all of {printable(', '.join(schema.member_columns(pair)))} when you edit it."
                )
            table = table.append_column(name, pa.nulls(len(table), dtype))
    return table


def exact_floats(values: pa.ChunkedArray, name: str, subject: str) -> pa.ChunkedArray:
    """Return a column of floats with NaN as null. pandas makes floats of any integers that have nulls."""
    largest_exact = 2.0 ** {16: 11, 32: 24, 64: 53}[values.type.bit_width]
    floats = values.cast(pa.float64())
    if pc.any(pc.greater_equal(floats, largest_exact)).as_py():
        raise BadIndexError(
            f"{subject}: the column '{printable(name)}' has {values.type.bit_width}-bit floats, which have "
            "rounded its numbers. Keep it as 64-bit integers."
        )
    return pc.if_else(pc.is_nan(floats), None, floats)


def check_rows(table: pa.Table, subject: str) -> None:
    """Raise if a member could not be read as its row says. The columns must have their standard types."""
    for pair in ["", *schema.pair_names(table.column_names)]:
        if schema.has_members(table.column_names, pair):
            _check_pair(table, pair, subject)


def _check_pair(table: pa.Table, pair: str, subject: str) -> None:
    names = {role: pair_column(pair, role) for role in (*MEMBER_COLUMNS, "size")}
    values = {role: schema.as_array(table[name]) for role, name in names.items()}

    def refuse(is_wrong: pa.Array, problem: str) -> None:
        refuse_rows(is_wrong, problem.format_map(names), subject)

    def is_one_of(role: str, *texts: str) -> pa.Array:
        """Return a mask of the rows whose text is in `texts`, without decoding the dictionary for each."""
        return pc.is_in(values[role].dictionary, pa.array(texts)).take(values[role].indices)

    refuse(is_one_of("archive", ""), "an empty {archive}, which must be null for a loose object")
    is_known = is_one_of("packing", PLAIN, ZIP, ROW_GROUP)
    refuse(pc.invert(is_known), f"a {{packing}} other than '{PLAIN}', '{ZIP}' and '{ROW_GROUP}'")
    for role, dtype in MEMBER_COLUMNS.items():
        if packing := _PACKING_OF.get(role):
            is_needed, reason = is_one_of("packing", packing).fill_null(False), f"the {{packing}} '{packing}'"
        else:
            is_needed, reason = values["archive"].is_valid(), "a value in {archive}"
        is_filled = values[role].is_valid()
        refuse(pc.and_not(is_needed, is_filled), f"{reason}, but no {{{role}}}")
        refuse(pc.and_not(is_filled, is_needed), f"a value in {{{role}}}, which needs {reason}")
        if dtype == pa.int64():
            refuse(pc.less(values[role], 0), f"a negative {{{role}}}")
    room = pc.subtract(values["archive_size"], values["offset"])
    refuse(pc.greater(values["length"], room), "{offset} and {length} that reach past its {archive_size}")
    is_other_size = pc.and_(is_one_of("packing", PLAIN), pc.not_equal(values["length"], values["size"]))
    refuse(is_other_size, f"the {{packing}} '{PLAIN}', but its {{length}} differs from its {{size}}")
    refuse(pc.greater_equal(values["crc32"], 1 << 32), "a {crc32} of more than 32 bits")
