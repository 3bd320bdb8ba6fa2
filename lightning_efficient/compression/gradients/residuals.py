"""What each rank keeps for each parameter: its residual, and its gradient's second moment."""

from collections.abc import Container, Iterator, Mapping, Sequence
from itertools import accumulate
from typing import Literal, NamedTuple, TypeAlias

import torch
from torch import Tensor

from lightning_efficient._shared.peers import Peers
from lightning_efficient.compression.kernels import LARGEST_SQUARE
from lightning_efficient.compression.parameters import as_real
from lightning_efficient.compression.wire.layout import TILE, BucketGroup, Layout, Member

Kind: TypeAlias = Literal["residual", "second_moment"]
KINDS: tuple[Kind, Kind] = ("residual", "second_moment")

_REDUCED_AT_ONCE = 1 << 22  # bounds the temporaries of a save


class Bucket(NamedTuple):
    """A flat buffer with the gradients of parameters end to end, each in its memory order."""

    buffer: Tensor
    parameters: Sequence[Tensor]


class ResidualCopy(NamedTuple):
    """What a rank kept for one parameter, flat, and whether its second moment had no seed yet."""

    values: dict[Kind, Tensor]
    is_unseeded: bool


class Residuals:
    """Stores them flat for each group of buckets, so that a step runs no Python for each tensor.

    DDP rebuilds its buckets, so values belong to parameter names, and are parked while they have
    no bucket. Loaded ones are parked on the host, where no stream can free them too early.
    """

    def __init__(
        self, parameters: Mapping[str, Tensor], relative: Container[str], peers: Peers
    ) -> None:
        self._parameters, self._relative, self._peers = parameters, relative, peers
        self._buffers_move = peers.is_grid  # each step then brings new ones
        self._names = {id(parameter): name for name, parameter in parameters.items()}
        tiles = (-(-as_real(parameter).numel() // TILE) for parameter in parameters.values())
        self._first_tiles = dict(zip(parameters, accumulate(tiles, initial=0), strict=False))
        self._seeds: list[tuple[str, Tensor, Tensor]] = []
        self.load({})

    def groups_of(self, buckets: Sequence[Bucket]) -> list[BucketGroup]:
        """The parameters of dense buckets of one dtype: the absolute ones, and the relative."""
        if self._buffers_move:
            key = tuple(id(parameter) for bucket in buckets for parameter in bucket.parameters)
        else:  # the layouts hold the buffers, so a rebuilt bucket cannot reuse an address
            key = tuple(bucket.buffer.data_ptr() for bucket in buckets)
        if key not in self._groups:
            alike = self._members_by_kind(buckets)
            placed = {name for group in self._all_groups() for name in group.layout.names}
            if any(member.name in placed for members in alike for member in members):
                self.park()
            self._groups[key] = [self._claim(members) for members in alike]
        elif self._buffers_move:
            for group, members in zip(
                self._groups[key], self._members_by_kind(buckets), strict=True
            ):
                group.layout.move_to(members)
        return self._groups[key]

    def let_go_of_gradients(self) -> None:
        """Hold none of the buffers that move, until the next step brings new ones."""
        for group in self._all_groups():
            group.layout.let_go()

    def names(self) -> set[str]:
        """The parameters that have a residual."""
        placed = (group.layout.names for group in self._all_groups())
        return set(self._parked["residual"]).union(*placed)

    def seed(self, group: BucketGroup, unscale: Tensor, used: Container[str] | None) -> None:
        """Start new second moments at their tensor's mean square. From zero, all entries tie."""
        layout = group.layout
        if group.second_moment is None or not self._unseeded:
            return
        moments = group.second_moment.split(layout.lengths)
        for name, gradient, moment in zip(layout.names, layout.gradients(), moments, strict=True):
            if name in self._unseeded and (used is None or name in used):
                norm = torch.linalg.vector_norm(gradient, dtype=group.residual.dtype) * unscale
                mean_square = (norm.square() / len(moment)).clamp(max=LARGEST_SQUARE).float()
                is_new = moment[0] == 0
                torch.where(is_new, mean_square, moment, out=moment)
                self._seeds.append((name, moment, is_new))

    def settle_seeds(self, keep: bool) -> None:
        """Keep this step's seeds, or undo them."""
        for name, moment, is_new in self._seeds:
            if keep:
                self._unseeded.discard(name)
            else:
                moment.masked_fill_(is_new, 0)
        self._seeds.clear()

    def copy(self, groups: Sequence[BucketGroup], names: set[str]) -> dict[str, ResidualCopy]:
        """What ``groups`` hold for ``names``, less the seeds that have yet to be settled."""
        copies = {name: ResidualCopy({}, name in self._unseeded) for name in names}
        for group in groups:
            for kind in () if names.isdisjoint(group.layout.names) else KINDS:
                if (array := getattr(group, kind)) is not None:
                    parts = array.clone().split(group.layout.lengths)
                    for name, part in zip(group.layout.names, parts, strict=True):
                        if name in names:
                            copies[name].values[kind] = part
        for name, _, is_new in self._seeds:
            if name in names:
                copies[name].values["second_moment"].masked_fill_(is_new, 0)
        return copies

    def swap(self, copies: Mapping[str, ResidualCopy]) -> None:
        """Exchange the values in force with those in ``copies``."""
        for kind in KINDS:
            for name, live in self.by_name(kind).items():
                if name in copies and kind in copies[name].values:
                    other = shaped(copies[name].values[kind], self._parameters[name])
                    held = live.clone()
                    live.copy_(other)
                    other.copy_(held)
        self._unseeded |= {name for name, copy in copies.items() if copy.is_unseeded}

    def make_relative(self, relative: Container[str]) -> None:
        """Keep second moments for these parameters from now on, and for no others."""
        self.park()
        self._relative = relative
        self.load({kind: self._parked[kind] for kind in KINDS})

    def by_name(self, kind: Kind) -> dict[str, Tensor]:
        """Views of one kind of value, each in its parameter's shape."""
        placed = {name: shaped(flat, self._parameters[name]) for name, flat in self._placed(kind)}
        return self._parked[kind] | placed

    def norm(self) -> float:
        """The Euclidean norm of all residuals."""
        arrays = [
            *(group.residual for group in self._all_groups()),
            *self._parked[KINDS[0]].values(),
        ]
        norms = [torch.linalg.vector_norm(array).to(self._peers.device) for array in arrays]
        return float(torch.linalg.vector_norm(torch.stack(norms))) if norms else 0.0

    def sizes(self) -> tuple[int, int, int]:
        """The entries to train, the bytes that they will need, and those allocated by now."""
        entries = needed = 0
        for name, parameter in self._parameters.items():
            if parameter.requires_grad:
                real = as_real(parameter)
                entries += real.numel()
                needed += real.numel() * (max(real.itemsize, 4) + 4 * (name in self._relative))
        arrays = (array for group in self._all_groups() for array in group[1:])
        return entries, needed, sum(array.nbytes for array in arrays if array is not None)

    def share(self) -> None:
        """Make the ranks hold the same, which one saved copy then describes.

        They adopt the mean residual, which keeps the sum. A second moment only sets a threshold,
        so it travels as one byte: rounding down to a power of two offsets taking the largest.
        """
        for kind in KINDS:
            arrays = [getattr(group, kind) for group in self._all_groups()]
            parked = self._parked[kind]
            for name in sorted(parked):
                if parked[name].is_floating_point():  # exponents are shared already
                    parked[name] = parked[name].clone(memory_format=torch.contiguous_format)
                    arrays.append(parked[name].view(-1))
            for array in arrays:
                for part in () if array is None else array.split(_REDUCED_AT_ONCE):
                    part.copy_(self._shared(kind, part.to(self._peers.device)))

    def copies(self, divisor: int) -> dict[str, dict[str, Tensor]]:
        """On the host: residuals over ``divisor``, and second moments as their exponents."""
        residuals, moments = (sorted(self.by_name(kind).items()) for kind in KINDS)
        return {
            "residual": {name: each.to("cpu", copy=True).div_(divisor) for name, each in residuals},
            "second_moment": {name: self._compact(name, each).cpu() for name, each in moments},
        }

    def load(self, saved: Mapping[str, Mapping[str, Tensor]]) -> None:
        """Replace everything with what ``copies`` returned. Second moments may be floats too."""
        self._groups: dict[tuple[int, ...], list[BucketGroup]] = {}
        self._unseeded = {name for name in self._parameters if name in self._relative}
        self._parked: dict[Kind, dict[str, Tensor]] = {
            kind: {
                name: values.cpu()
                for name, values in saved.get(kind, {}).items()
                if kind == "residual" or name in self._relative
            }
            for kind in KINDS
        }

    def park(self, device: str | None = None) -> None:
        """Dissolve the groups, so that the next buckets may form others. ``device`` takes all."""
        # One kind at a time, so that only one is ever held twice.
        for kind in reversed(KINDS):
            parked = {name: each.to(device) for name, each in self._parked[kind].items()}
            self._parked[kind] = parked | {
                name: shaped(flat.to(device, copy=True), self._parameters[name])
                for name, flat in self._placed(kind)
            }
            for groups in self._groups.values():
                groups[:] = [group._replace(second_moment=None) for group in groups]
        self._groups.clear()

    def _compact(self, name: str, moment: Tensor) -> Tensor:
        """A parked one may be what a checkpoint held, and is handed on without rounding."""
        exponents = _to_exponents(moment) if moment.is_floating_point() else moment
        is_parked = name in self._parked["second_moment"] and moment.is_floating_point()
        is_rounded = is_parked and not torch.equal(_from_exponents(exponents), moment)
        return moment.clone() if is_rounded else exponents

    def _shared(self, kind: Kind, part: Tensor) -> Tensor:
        if kind == "residual":
            return self._peers.mean(part)
        return _from_exponents(self._peers.max(_to_exponents(part)))

    def _all_groups(self) -> list[BucketGroup]:
        return [group for groups in self._groups.values() for group in groups]

    def _placed(self, kind: Kind) -> Iterator[tuple[str, Tensor]]:
        for group in self._all_groups():
            if (array := getattr(group, kind)) is not None:
                yield from zip(group.layout.names, array.split(group.layout.lengths), strict=True)

    def _members_by_kind(self, buckets: Sequence[Bucket]) -> list[list[Member]]:
        members = [member for bucket in buckets for member in self._members(bucket)]
        alike = ([m for m in members if (m.name in self._relative) == r] for r in (False, True))
        return [each for each in alike if each]

    def _members(self, bucket: Bucket) -> Iterator[Member]:
        buffer, start = as_real(bucket.buffer).view(-1), 0  # torch 2.9 has complex buckets
        for parameter in bucket.parameters:
            name = name_of(parameter, self._names)
            if length := as_real(parameter).numel():
                yield Member(name, buffer, start, length, self._first_tiles[name])
            start += length

    def _claim(self, members: Sequence[Member]) -> BucketGroup:
        layout = Layout(members, self._peers.rank, self._peers.size)

        def array(kind: Kind, dtype: torch.dtype) -> Tensor:
            whole = torch.zeros(layout.length, dtype=dtype, device=layout.device)
            for name, flat in zip(layout.names, whole.split(layout.lengths), strict=True):
                if (parked := self._parked[kind].pop(name, None)) is not None:
                    parked = _from_exponents(parked) if parked.dtype == torch.uint8 else parked
                    shaped(flat, self._parameters[name]).copy_(parked)
            return whole

        residual = array("residual", torch.promote_types(layout.dtype, torch.float32))
        is_relative = members[0].name in self._relative
        return BucketGroup(
            layout, residual, array("second_moment", torch.float32) if is_relative else None
        )


def name_of(parameter: Tensor, names: Mapping[int, str]) -> str:
    """That of a bucket's parameter, given the model's by their ``id``."""
    if (name := names.get(id(parameter))) is None:
        raise ValueError(
            "DDP reduces a parameter that is not in the model given to CompressionState. "
            "Pass it the DDP model on which the hook is registered."
        )
    return name


def shaped(flat: Tensor, parameter: Tensor) -> Tensor:
    """A bucket holds a parameter in its memory order (channels_last), unless that has gaps."""
    real = as_real(parameter)
    if torch.empty_like(real, device="meta").stride() == real.stride():
        return flat.as_strided(real.shape, real.stride())
    return flat.view(real.shape)


def _to_exponents(values: Tensor) -> Tensor:
    return (values.float().view(torch.int32) >> 23).to(torch.uint8)


def _from_exponents(exponents: Tensor) -> Tensor:
    return (exponents.int() << 23).view(torch.float32)
