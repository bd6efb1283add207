"""Assembling tensors, and parts of them, from the pieces that a checkpoint stores."""

import contextlib
import math
from collections.abc import Iterable, Iterator
from typing import Any

import numpy as np

from tffs import errors
from tffs.checkpoint.formats.engine import NO_COLUMNS, Engine, Tallies
from tffs.checkpoint.formats.store import (
    MAX_ARRAY_RANK,
    Extent,
    OpenCheckpoint,
    Piece,
    Request,
    TensorInfo,
    raise_fault,
)
from tffs.checkpoint.formats.table import damaged
from tffs.checkpoint.tensors import boxes, dtypes
from tffs.checkpoint.tensors.boxes import Selection
from tffs.checkpoint.tensors.dtypes import Array, DType
from tffs.registry import filesystem_for
from tffs.runtime.memory import Arena

_MANY_SLICES = 16

_Placed = list[tuple[Request, Any]]
"""A request for each piece, as yet without `out`, and the slices of the result that it fills."""
BoxPlan = _Placed | str
"""All of a small tensor needs only its name, since such tensors are read as `Columns`."""
BoxRead = tuple[BoxPlan, Array]
"""The plan for a box, and an array of the box's shape to fill, in any layout."""


def forget_damaged(error: errors.TffsError) -> None:
    """Drops a faulty file from the caches, in case it was damaged on its way into them."""
    if isinstance(error, errors.DataLossError) and error.path:
        with contextlib.suppress(errors.TffsError):
            filesystem_for(error.path).forget(error.path)


class Assembler:
    """Reads tensors by their stored keys, which the caller has checked."""

    def __init__(self, checkpoint: OpenCheckpoint, verify: bool) -> None:
        self._checkpoint = checkpoint
        self._sliced: dict[str, list[Piece]] = {}
        self._disjoint: set[tuple[boxes.Box, ...]] = set()
        self.engine = Engine(checkpoint, verify)
        self.verifier = self.engine.verifier
        self.is_closed = False

    @contextlib.contextmanager
    def guard(self, name: str | None = None) -> Iterator[None]:
        """Tells an overwrite from damage, and gives every error a file and a tensor."""
        url = self._checkpoint.url
        if self.is_closed:
            raise errors.FailedPreconditionError("the reader is closed", url)
        try:
            yield
        except errors.TffsError as error:
            if isinstance(error, errors.DataLossError | errors.NotFoundError):
                forget_damaged(error.at(url))
                self._checkpoint.check_current()
            raise error.at(url, name)
        except MemoryError:
            cause = "not enough memory; read less at a time, as get_slice and iter_chunks do"
            raise errors.ResourceExhaustedError(cause, url, name) from None

    def info(self, name: str) -> TensorInfo:
        try:
            return self._checkpoint.info(name)
        except errors.TffsError as error:
            raise error.at(self._checkpoint.url, name)

    def read(
        self,
        name: str,
        selection: Selection | None = None,
        dtype: Any = None,
        out: Array | None = None,
    ) -> Array:
        """Returns the selected elements, in `out` if given."""
        with self.guard(name):
            info = self._checkpoint.info(name)
            pieces = self.pieces(info, selection)
            is_plain = selection is None and dtype is None and out is None
            is_whole = is_plain and len(pieces) == 1 and pieces[0].box.shape == info.shape
            if is_whole and (small := self.engine.read_one(pieces[0])) is not None:
                return small
            target = info.dtype if dtype is None else dtypes.as_dtype(dtype)
            dtypes.check_cast(info.dtype, target)
            placed = _place(info, pieces, selection)
            self.verifier.check_stored([request.piece for request, _ in placed], raise_fault)
            shape = info.shape if selection is None else tuple(map(len, selection))
            array = np.empty(shape, target.dtype) if out is None else out
            self.engine.fill(_aimed_at(array, placed), raise_fault)
            return array

    def read_many(
        self,
        names: list[str],
        floats_as: DType | None,
        mmap: bool,
        parts: Iterable[BoxRead] = (),
    ) -> list[Array]:
        """Returns the named tensors, and in the same plan fills `parts`."""
        with self.guard():
            arrays, is_pending = np.empty(len(names), object), np.ones(len(names), bool)
            small, limits = NO_COLUMNS, self.engine.limits
            limit = limits.small if mmap or floats_as else limits.gathered
            if columns := self._checkpoint.columns(names, limit):
                small = self.engine.read_columns(columns, names, floats_as, arrays)
                is_pending[columns.positions] = False
            pending = np.flatnonzero(is_pending)
            infos = [self.info(names[position]) for position in pending.tolist()]
            others, requests = self._allocate(infos, floats_as, mmap)
            arrays[pending] = np.fromiter(others, object, len(others))
            small_names, outs = [], []
            for plan, out in parts:
                if isinstance(plan, str):
                    small_names.append(plan)
                    outs.append(out)
                else:
                    requests += _aimed_at(out, plan)
            if outs and (columns := self._checkpoint.columns(small_names, limits.small)):
                small = small.joined(self.engine.copy_columns(columns, small_names, outs))
            self.engine.fill(requests, raise_fault, also=small)
            return arrays.tolist()

    def plan_boxes(self, parts: Iterable[tuple[str, boxes.Box | None]]) -> list[BoxPlan]:
        """Raises unless slices cover these boxes, and the files have room for those slices."""
        with self.guard():
            parts = list(parts)
            small = self._check_small([name for name, box in parts if box is None])
            plans: list[BoxPlan] = []
            pieces: dict[tuple[str, boxes.Box], Piece] = {}
            for name, box in parts:
                if box is None and name in small:
                    plans.append(name)
                else:
                    plans.append(placed := self._place_box(self.info(name), box))
                    pieces |= {(name, request.piece.box): request.piece for request, _ in placed}
            self.verifier.check_stored(list(pieces.values()), raise_fault)
            return plans

    def stored_bytes(self, name: str, max_bytes: int) -> Iterator[Array]:
        """Yields the bytes of a tensor whose dtype cannot be read, where the format allows."""
        info = self.info(name)
        for start in range(0, info.nbytes, max_bytes):
            part = range(start, min(start + max_bytes, info.nbytes))
            with self.guard(name):
                [piece] = self.verifier.check_stored([self._as_bytes(info)], raise_fault)
                out = np.empty(len(part), np.uint8)
                self.engine.fill([Request(piece, (part,), out)], raise_fault)
            yield out

    def find_faults(self) -> list[errors.TffsError]:
        faults: list[errors.TffsError] = []
        names, pieces, small = self._checkpoint.names, [], NO_COLUMNS
        if columns := self._checkpoint.columns(names, self.engine.limits.small):
            small = self.engine.visit_columns(columns, names, lambda *_: None, faults.append)
            names = np.delete(np.array(names, object), columns.positions).tolist()
        for name in names:
            try:
                if (info := self.info(name)).dtype.is_readable:
                    pieces += [request.piece for request, _ in self._place_all(info)]
                else:
                    pieces.append(self._as_bytes(info))
            except (errors.DataLossError, errors.UnimplementedError) as fault:
                faults.append(fault.at(self._checkpoint.url, name))
        stored = self.verifier.check_stored(_without_repeated_views(pieces), faults.append)
        self.engine.fill(list(map(Request, stored)), faults.append, also=small)
        return faults

    def pieces(self, info: TensorInfo, selection: Selection | None = None) -> list[Piece]:
        """Returns the tensor's disjoint pieces, if it is of a kind that we can read.

        Of a tensor in many slices, it may give only those that `selection` needs.
        """
        if info.name in self._sliced:
            return self._sliced[info.name]
        if len(info.shape) > MAX_ARRAY_RANK:
            raise errors.UnimplementedError(f"its rank exceeds NumPy's limit of {MAX_ARRAY_RANK}")
        _ = info.dtype.dtype  # Raises for an unreadable one.
        if selection is not None and info.slice_count >= _MANY_SLICES:
            near = self._checkpoint.pieces_near(info.name, selection)
            if _cover(near, selection) and not self._describe_overlap(near):
                return near  # Otherwise all of them are needed to name the fault.
        pieces = self._checkpoint.pieces(info.name)
        if len(pieces) > 1:
            if overlap := self._describe_overlap(pieces):
                raise damaged(overlap)
            self._sliced[info.name] = pieces
        return pieces

    def _describe_overlap(self, pieces: list[Piece]) -> str | None:
        """A model's layers tend to be cut alike, so each cut is checked once."""
        cut = tuple(piece.box for piece in pieces)
        if len(cut) > 1 and cut not in self._disjoint:
            if overlap := boxes.describe_overlap(boxes.as_array(cut, len(cut[0].shape))):
                return overlap
            self._disjoint.add(cut)
        return None

    def _check_small(self, names: list[str]) -> set[str]:
        """Returns those of the tensors that suit `Columns`. Raises unless each is stored."""
        columns = self._checkpoint.columns(names, self.engine.limits.small) if names else None
        if columns is None:
            return set()
        self.verifier.check_stored_rows(columns, names, raise_fault)
        return {names[position] for position in columns.positions.tolist()}

    def _as_bytes(self, info: TensorInfo) -> Piece:
        if not self._checkpoint.has_opaque_bytes:
            _ = info.dtype.dtype  # Raises.
        [piece] = self._checkpoint.pieces(info.name)
        return piece._replace(dtype=dtypes.as_dtype("uint8"), box=boxes.whole((info.nbytes,)))

    def _place_all(self, info: TensorInfo) -> _Placed:
        return self._place_box(info, None)

    def _place_box(self, info: TensorInfo, box: boxes.Box | None) -> _Placed:
        selection = None
        if box is not None and box.shape != info.shape:
            selection = tuple(range(part.start, part.stop) for part in box.slices)
        try:
            return _place(info, self.pieces(info, selection), selection)
        except errors.TffsError as error:
            raise error.at(tensor=info.name)

    def _allocate(
        self, infos: list[TensorInfo], floats_as: DType | None, mmap: bool
    ) -> tuple[list[Array], list[Request]]:
        """Returns an array for each tensor, and the requests that fill those not mapped."""
        plans = list(map(self._place_all, infos))
        self.verifier.check_stored([r.piece for plan in plans for r, _ in plan], raise_fault)
        kinds = [floats_as if floats_as and i.dtype.is_floating else i.dtype for i in infos]
        tensors = list(zip(infos, plans, kinds, strict=True))
        unchanged = (
            plan[0][0].piece for i, plan, kind in tensors if len(plan) == 1 and kind is i.dtype
        )
        mapped = self.engine.map(list(unchanged)) if mmap else {}
        maps = [mapped.pop(info.name, None) for info in infos]  # A repeated name gets a copy.
        unmapped = (one for one, array in zip(tensors, maps, strict=True) if array is None)
        sizes = [info.size * kind.size for info, _, kind in unmapped]
        memories = iter(Arena(sizes).take(sizes))
        arrays, requests = [], []
        for (info, placed, kind), array in zip(tensors, maps, strict=True):
            if array is None:
                memory = next(memories)
                array = np.ndarray(info.shape, kind.dtype, memory if kind.size else None)
                requests += _aimed_at(array, placed)
            arrays.append(array)
        return arrays, requests


class Sweep:
    """One pass over all of a numeric tensor, in runs of consecutive elements.

    Each byte is read once, and so is verified only by `finish`. Publish nothing before then.
    """

    def __init__(self, assembler: Assembler, info: TensorInfo) -> None:
        self._assembler = assembler
        self._info = info
        self._tallies: Tallies = {}
        with assembler.guard(info.name):
            self._pieces = assembler.verifier.check_stored(assembler.pieces(info), raise_fault)
        places = [piece.location for piece in self._pieces]
        self.is_direct = all(isinstance(p, Extent) and not (p.view or p.decode) for p in places)
        """If not, a read prepares a whole piece first, which threads should not do at once."""

    def read(self, box: boxes.Box, out: Array) -> Array:
        selection = tuple(range(part.start, part.stop) for part in box.slices)
        with self._assembler.guard(self._info.name):
            requests = _aimed_at(out, _place(self._info, self._pieces, selection))
            self._assembler.engine.fill(requests, raise_fault, self._tallies)
        return out

    def finish(self) -> None:
        with self._assembler.guard(self._info.name):
            self._assembler.verifier.judge(self._tallies.values(), raise_fault)


def _cover(pieces: list[Piece], selection: Selection) -> bool:
    shared = filter(None, (boxes.intersect(piece.box, selection) for piece in pieces))
    covered = sum(math.prod(map(len, inside)) for inside, _ in shared)
    return covered == math.prod(map(len, selection))


def _place(info: TensorInfo, pieces: list[Piece], selection: Selection | None) -> _Placed:
    placed: _Placed = []
    if selection is None:
        placed = [(Request(piece), piece.box.slices) for piece in pieces]
        missing = info.size - sum(piece.box.volume for piece in pieces)
    else:
        missing = math.prod(map(len, selection))
        for piece in pieces:
            if shared := boxes.intersect(piece.box, selection):
                inside, place = shared
                count = math.prod(map(len, inside))
                placed.append(
                    (Request(piece, None if count == piece.box.volume else inside), place)
                )
                missing -= count
    if missing:
        stored = boxes.as_array([piece.box for piece in pieces], len(info.shape))
        raise damaged(str(boxes.describe_gap(info.shape, stored)))
    return placed


def _without_repeated_views(pieces: list[Piece]) -> list[Piece]:
    """Views of one extent share its checksum, so verifying the first verifies them all."""
    kept: dict[object, Piece] = {}
    for number, piece in enumerate(pieces):
        is_view = isinstance(piece.location, Extent) and piece.location.view
        kept.setdefault(piece.location[:3] if is_view else number, piece)
    return list(kept.values())


def _aimed_at(array: Array, placed: _Placed) -> list[Request]:
    return [Request(piece, part, boxes.view(array, place)) for (piece, part, _), place in placed]
