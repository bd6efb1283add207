"""Comparing two checkpoints by their values, whatever their format and slicing."""

import math
import sys
from collections.abc import Callable, Iterator, Mapping
from functools import partial
from itertools import zip_longest
from typing import Any, Literal, NamedTuple, get_args

import numpy as np

from tffs import errors, uri
from tffs.checkpoint import notebook
from tffs.checkpoint.formats.progress import Progress
from tffs.checkpoint.formats.store import TensorInfo
from tffs.checkpoint.objects.keys import OBJECT_GRAPH_KEY
from tffs.checkpoint.objects.names import Patterns, as_list, choose
from tffs.checkpoint.objects.pairing import Pairing, pair
from tffs.checkpoint.reading.reader import CheckpointReader
from tffs.checkpoint.tensors.dtypes import Array, Shape
from tffs.checkpoint.tools import plain_values
from tffs.checkpoint.tools.distances import Products, change_and_cosine, products
from tffs.checkpoint.tools.statistics import position_in
from tffs.checkpoint.tools.streaming import blocks, stream
from tffs.checkpoint.tools.tables import find_tables, find_unequal, read_whole, row_order

Kind = Literal["only_in_a", "only_in_b", "shape", "dtype", "values", "plain"]
Order = Literal["name", "change", "cosine"]

_MAX_SHOWN = 40
_FEW = 4096  # Below this many elements, cutting into blocks costs more than comparing.


class Difference(NamedTuple):
    """How one tensor differs between the checkpoints `a` and `b`."""

    name: str
    """The key in the first checkpoint, or in the second if only that has the tensor."""
    readable_name: str
    kind: Kind
    a: TensorInfo | None
    b: TensorInfo | None
    differing: int = 0
    """How many elements are beyond the tolerances."""
    first_position: Shape | None = None
    max_abs_difference: float | None = None
    """NaN if a NaN meets a number. None for strings and variants."""
    relative_change: float | None = None
    """`|b - a| / |a|` in the Euclidean norm, for floating-point and complex tensors."""
    cosine: float | None = None
    """Of the angle between the two. None if either is all zeros."""
    plain: tuple[str | None, str | None] | None = None
    """For a value in a PyTorch file that is no tensor: its JSON in each, or None if absent."""

    def describe(self) -> str:
        """Returns a few words, such as `3 of 12, by up to 0.5, from [0, 1]`."""
        if self.plain:
            texts = [one or "absent" for one in self.plain]
            return " -> ".join(t[:_MAX_SHOWN] + "..." if t[_MAX_SHOWN:] else t for t in texts)
        types = [f"{one.dtype.name} {list(one.shape)}" for one in (self.a, self.b) if one]
        if self.a is None or self.b is None:
            return f"only in {'A' if self.a else 'B'}: {types[0]}"
        if self.kind != "values":
            return " -> ".join(types)
        text = f"{self.differing:,} of {self.a.size:,}"
        if (gap := self.max_abs_difference) is not None:
            text += ", with NaN" if math.isnan(gap) else f", by up to {gap:.3g}"
        return text + (f", from {list(self.first_position)}" if self.first_position else "")


class Comparison(NamedTuple):
    """The result of `diff`."""

    differences: list[Difference]
    """Empty if the two are equal."""
    equal: int
    """The number of tensors that are equal."""
    prefixes: tuple[str, str]
    """The checkpoints that were compared. A folder stands for its latest."""
    notes: list[str]

    def _repr_html_(self) -> str:
        title = "{} and {}: ".format(*self.prefixes)
        title += f"{len(self.differences):,} different, {self.equal:,} equal"
        rows = (
            (d.readable_name, d.relative_change, d.cosine, d.describe()) for d in self.differences
        )
        return notebook.table(title, ("name", "change", "cosine", "difference"), rows, self.notes)


class _Mismatch(NamedTuple):
    """The differences in one block: their count, the first's flat position and the largest gap."""

    differing: int
    first: int
    largest: float | None


_Findings = list[_Mismatch | Products]


def diff(
    a: uri.PathLike,
    b: uri.PathLike,
    *,
    rtol: float = 0.0,
    atol: float = 0.0,
    ignore_dtype: bool = False,
    select: Patterns = (),
    exclude: Patterns = (),
    sort: Order = "name",
    progress: Progress | None = None,
) -> Comparison:
    """Compares the shapes, dtypes and values of two checkpoints.

    Floats are equal if `abs(a - b) <= atol + rtol * abs(b)` or both are NaN; others, if identical.
    Tensors are paired by their path through the model, so the object graphs may differ. With
    `ignore_dtype`, numbers of different types are compared by value. Sorting by `change` or
    `cosine` puts the most changed tensors first, after any with a NaN or of another shape.
    """
    if sort not in get_args(Order):
        raise errors.InvalidArgumentError(f"sort by name, change or cosine, not by {sort!r}")
    if not (0 <= rtol < math.inf and 0 <= atol < math.inf):
        raise errors.InvalidArgumentError("tolerances must be finite, and 0 or more")
    with CheckpointReader(a) as first, CheckpointReader(b) as second:
        excludes_graph = OBJECT_GRAPH_KEY in as_list(exclude)
        sides = [reader.names(strict=not excludes_graph) for reader in (first, second)]
        pairing = pair(*sides)
        rows: list[tuple[str | None, str | None]] = [(k, pairing.keys.get(k)) for k in first]
        paired = set(pairing.keys.values())
        rows += [(None, key) for key in second if key not in paired]
        differences, comparable, equal = [], {}, 0
        infos = [{info.name: info for info in reader.infos()} for reader in (first, second)]
        for key_a, key_b in choose(sides, rows, select, exclude):
            if OBJECT_GRAPH_KEY in (key_a, key_b):
                graphs = [side.graph and side.graph.serialized for side in sides]
                equal += graphs[0] is not None and graphs[0] == graphs[1]
                continue
            one = None if key_a is None else infos[0][key_a]
            other = None if key_b is None else infos[1][key_b]
            key, side = (key_b, sides[1]) if key_a is None else (key_a, sides[0])
            found = Difference(key, side.name_of(key), _kind(one, other, ignore_dtype), one, other)
            if found.kind == "values":
                comparable[key] = found
            else:
                differences.append(found)
        compare = partial(_compare_part, rtol, atol)
        for key, findings in _compare_all(first, second, pairing, comparable, compare, progress):
            if any(isinstance(one, _Mismatch) for one in findings):
                differences.append(_with_details(comparable[key], findings))
            else:
                equal += 1
        for path, both in plain_values.differences((first, second), rtol, atol, select, exclude):
            differences.append(Difference(path, path, "plain", None, None, plain=both))
        prefixes = uri.redact(first.prefix), uri.redact(second.prefix)
        notes = pairing.notes(sides[0])
    return Comparison(sorted(differences, key=partial(_rank, sort)), equal, prefixes, notes)


def _rank(order: Order, one: Difference) -> tuple[float, str]:
    figure = one.cosine if order == "cosine" else one.relative_change and -one.relative_change
    is_mismatched = one.kind not in ("values", "plain")
    if order == "name" or is_mismatched or (figure and math.isnan(figure)):
        return -math.inf, one.name
    return math.inf if figure is None else max(figure, -sys.float_info.max), one.name


def _kind(a: TensorInfo | None, b: TensorInfo | None, ignore_dtype: bool) -> Kind:
    """Returns the first way in which two tensors differ, or `values` if only those are left."""
    if a is None or b is None:
        return "only_in_b" if a is None else "only_in_a"
    if a.shape != b.shape:
        return "shape"
    is_alike = a.dtype.name == b.dtype.name or (ignore_dtype and a.dtype.size and b.dtype.size)
    return "values" if is_alike else "dtype"


def _compare_all(
    first: CheckpointReader,
    second: CheckpointReader,
    pairing: Pairing,
    comparable: Mapping[str, Difference],
    compare: Callable[..., _Findings],
    progress: Progress | None,
) -> Iterator[tuple[str, _Findings]]:
    """Yields each key of `comparable` with its findings. Tables compare by key."""
    streamed = {key: (one.a, one.b) for key, one in comparable.items() if one.a and one.b}
    sources = {first: {key: key for key in pairing.keys}, second: pairing.keys}
    tables = {
        table: values
        for table, values in find_tables(first.names(), first.info).items()
        if table in pairing.keys
        and not streamed.keys().isdisjoint((table, values))
        and _kind(first.info(table), second.info(pairing.keys[table]), False) == "values"
    }
    for table in find_unequal(sources, list(map(first.info, tables))):
        order = row_order(read_whole(second, pairing.keys[table]), read_whole(first, table))
        for key in streamed.keys() & {table, tables[table]} if order is not None else ():
            theirs = read_whole(second, pairing.keys[key])[order]
            yield key, compare(first.info(key), 0, read_whole(first, key), theirs)
            del streamed[key]

    for key in [key for key, (one, _) in streamed.items() if not one.dtype.is_readable]:
        stored = zip_longest(first.stored_bytes(key), second.stored_bytes(pairing.keys[key]))
        is_same = all(np.array_equal(*both) for both in stored)
        yield key, [] if is_same else [_Mismatch(first.info(key).size, 0, None)]
        del streamed[key]

    # Equal parts are not summed, which would slow the usual check. The rare tensor that has both
    # equal and changed parts is read again, for its norm.
    infos = [a if a.nbytes >= b.nbytes else b._replace(name=a.name) for a, b in streamed.values()]
    for sums_all in False, True:
        mixed, results, work = [], [], partial(compare, sums_all=sums_all)
        with stream(sources, infos, None if sums_all else progress, work) as parts:
            for part in parts:
                results.append(part.result)
                if part.is_last:
                    found = [one for result in results for one in result]
                    if not all(results) and any(isinstance(one, Products) for one in found):
                        mixed.append(part.info)
                    else:
                        yield part.info.name, found
                    results = []
        infos = mixed


def _with_details(difference: Difference, findings: _Findings) -> Difference:
    assert difference.a is not None
    shape = difference.a.shape
    found = [one for one in findings if isinstance(one, _Mismatch)]
    if sums := [one for one in findings if isinstance(one, Products)]:
        change, cosine = change_and_cosine(sums)
        difference = difference._replace(relative_change=change, cosine=cosine)
    gaps = [one.largest for one in found if one.largest is not None]
    return difference._replace(
        differing=sum(one.differing for one in found),
        first_position=position_in(shape, found[0].first),
        max_abs_difference=math.nan if any(map(math.isnan, gaps)) else max(gaps, default=None),
    )


def _compare_part(
    rtol: float,
    atol: float,
    info: TensorInfo,
    start: int,
    a: Array,
    b: Array,
    sums_all: bool = False,
) -> _Findings:
    is_whole = a.size == info.size
    if (
        is_whole
        and a.size < _FEW
        and a.dtype == b.dtype
        and not a.dtype.hasobject
        and a.tobytes() == b.tobytes()
    ):
        return []
    compared = [(_compare_block(rtol, atol, start + at, x, y), x, y) for at, x, y in blocks(a, b)]
    found: _Findings = [mismatch for mismatch, _, _ in compared if mismatch]
    may_count = sums_all or (not is_whole and (rtol or atol))
    if (found or may_count) and not (_is_exact(a) and _is_exact(b)):
        found += [products(x, y, not (mismatch or rtol or atol)) for mismatch, x, y in compared]
    return found


def _compare_block(rtol: float, atol: float, start: int, a: Array, b: Array) -> _Mismatch | None:
    if a.dtype == b.dtype and a.dtype.char in "fd" and not rtol and not atol:
        # The usual case needs no wider type, unless there are NaNs or infinities.
        if not (count := int(np.count_nonzero(differs := a != b))):
            return None
        with np.errstate(all="ignore"):
            delta = a - b
        if math.isfinite(gap := float(np.abs(delta, out=delta).max())):
            return _Mismatch(count, start + int(differs.argmax()), gap)
    gaps = None
    if a.dtype == object:
        differs = a != b
    elif a.dtype == b.dtype and _same_bits(a, b):
        return None
    elif _is_exact(a) and _is_exact(b):
        a, b = (x if x.dtype.kind in "iu" else x.astype(np.int8) for x in (a, b))
        differs = a != b
        gaps = np.abs(a.astype(np.longdouble) - b)
    else:
        differs, gaps = _compare_floats(a, b, rtol, atol)
    if not (count := int(np.count_nonzero(differs))):
        return None
    largest = None if gaps is None else float((gaps * differs if rtol else gaps).max())
    return _Mismatch(count, start + int(differs.argmax()), largest)


def _same_bits(a: Array, b: Array) -> bool:
    word = np.uint8 if a.nbytes % 8 else np.uint64
    return bool((a.view(word) == b.view(word)).all())


def _is_exact(values: Array) -> bool:
    return "float" not in values.dtype.name and values.dtype.kind != "c"


def _compare_floats(a: Array, b: Array, rtol: float, atol: float) -> tuple[Array, Array]:
    wide: Any = np.complex128 if "c" in (a.dtype.kind, b.dtype.kind) else np.float64
    with np.errstate(all="ignore"):
        gaps, reference = a.astype(wide), b.astype(wide)
        gaps -= reference
        gaps = np.abs(gaps)
        differs = gaps > (atol + rtol * np.abs(reference) if rtol else atol)
        if not np.isfinite(gaps.max()):
            values = a.astype(wide)
            is_same = (values == reference) | (np.isnan(values) & np.isnan(reference))
            gaps[is_same] = 0
            differs |= ~np.isfinite(gaps)
    return differs, gaps
