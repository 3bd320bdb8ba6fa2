"""The copy of some parameters on which all ranks agree, and this rank's distance from it."""

from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import contextmanager
from itertools import accumulate
from typing import Literal

import torch
from torch import Tensor

from lightning_efficient._private_fsdp import is_dtensor, local
from lightning_efficient.compression.codec import Entries
from lightning_efficient.compression.layout import TILE, BucketGroup, Layout, Member
from lightning_efficient.compression.residuals import as_real

Followers = Callable[[Tensor], Sequence[Tensor]]
"""The copies that an optimizer keeps of a parameter, which must move when the parameter does."""


def own_values(parameter: Tensor) -> Tensor:
    """A real view of the parameter, or of this rank's shard of it."""
    return as_real(local(parameter))


class SharedWeights:
    """Parameters of one device and dtype, with two flat arrays: the shared weights, and a residual.

    The residual is ``shared - parameter``, so it has the sign of a gradient. While the rank trains,
    it lives in the parameters, and the array only holds its latest measurement. Between
    ``put_aside`` and ``take_up`` the array holds it, and the parameters are the shared weights.

    Attributes:
        group: The residual, as the kernels select from it.
        followers: Finds what must move with a parameter.
    """

    def __init__(
        self, parameters: Mapping[str, Tensor], followers: Followers, rank: int, world_size: int
    ) -> None:
        self.parameters, self.followers = dict(parameters), followers
        weights = list(map(own_values, parameters.values()))
        lengths = [each.numel() for each in weights]
        dtype = torch.promote_types(weights[0].dtype, torch.float32)
        with torch.inference_mode(False):  # which a validation pass would hand down
            self._shared = weights[0].new_zeros(sum(lengths), dtype=dtype)
            self._residual = torch.zeros_like(self._shared)
            self._shared_views, self._residual_views = (
                list(map(Tensor.view_as, flat.split(lengths), weights))
                for flat in (self._shared, self._residual)
            )
        starts = accumulate(lengths, initial=0)
        first_tiles = accumulate((-(-length // TILE) for length in lengths), initial=0)
        places = zip(self.parameters, starts, lengths, first_tiles, strict=False)
        members = [Member(name, self._residual, *place) for name, *place in places]
        layout = Layout(members, rank, world_size)
        self.group = BucketGroup(layout, self._residual, None)
        # Tiles start at multiples of 32 positions, so a table spares a search for each entry.
        words = torch.arange(0, layout.shards * layout.shard_length, 32, device=layout.device)
        self._shifts = layout.offsets_of(words) - words
        self._aside: Literal["for use", "for loading"] | None = "for use"
        self._replaced: set[int] = set()
        self._hidden: list[Tensor] | None = None  # the rank's own weights, while others are shown

    @property
    def nbytes(self) -> int:
        """The memory that it holds."""
        return 2 * self._shared.nbytes + self._shifts.nbytes

    @property
    def is_aside(self) -> bool:
        """Whether the array holds the residual, and not merely a measurement of it."""
        return self._aside is not None

    def measure(self) -> None:
        """Bring the array of the residual up to date."""
        self.take_up()
        for shared, weight, residual in self._each():
            torch.sub(shared, weight, out=residual)

    @contextmanager
    def editing(self) -> Iterator[tuple[Tensor, Tensor]]:
        """Change the flat shared weights and the last measured residual. The parameters follow."""
        yield self._shared, self._residual
        self._write_parameters()

    def by_offset(self, entries: Entries) -> Entries:
        """Entries as the flat arrays index them."""
        offsets = self._shifts.index_select(0, entries.positions >> 5).add_(entries.positions)
        return Entries(offsets, entries.values.to(self._shared.dtype))

    def put_aside(self) -> None:
        """Make the parameters the shared weights, which the user may then change on all ranks."""
        if self._aside != "for use":
            self.measure()
            with self._moving_followers():
                for shared, weight, _ in self._each():
                    weight.copy_(shared)
            self._aside = "for use"

    def expect_loading(self) -> None:
        """Loaded weights are no update. ``take_up`` will tell them from those that stayed."""
        if self._aside is None:
            self.measure()
            self._aside = "for loading"

    def take_up(self) -> None:
        """Go on training, from shared weights that are whatever the parameters were set to."""
        if self._aside is None:
            return
        for index, (shared, weight, residual) in enumerate(self._each()):
            if self._aside == "for use":
                shared.copy_(weight)
            elif not torch.equal(shared - weight, residual):
                shared.copy_(weight)
                residual.zero_()
                self._replaced.add(index)
        self._aside = None
        self._write_parameters()

    def without_replaced(self, entries: Entries) -> Entries:
        """Zero the entries, by offset, of parameters that were loaded while those travelled."""
        if not self._replaced:
            return entries
        lengths = self.group.layout.device_lengths
        is_kept = lengths.new_tensor([index not in self._replaced for index in range(len(lengths))])
        owners = torch.bucketize(entries.positions, lengths.cumsum(0), right=True)
        return Entries(entries.positions, entries.values * is_kept[owners])

    def forget_replaced(self) -> None:
        """Note that a new exchange has been selected from the parameters as they are."""
        self._replaced.clear()

    def inherit(self, earlier: "SharedWeights", factor: float) -> None:
        """Take ``factor`` times a finished run's residual, where weights are as it left them."""
        theirs = zip(earlier._shared_views, earlier._residual_views, strict=True)
        left = dict(zip(earlier.parameters.values(), theirs, strict=True))
        for parameter, (_, weight, own) in zip(self.parameters.values(), self._each(), strict=True):
            if parameter in left and torch.equal(left[parameter][0].to(weight), weight):
                own.copy_(left[parameter][1]).mul_(factor)

    @contextmanager
    def showing_shared(self) -> Iterator[None]:
        """Have the parameters show the shared weights, to be read. Nothing is rounded."""
        if self._aside is not None or self._hidden is not None:
            yield
            return
        own = self._hidden = []
        try:
            for parameter, shared in zip(self.parameters.values(), self._shared_views, strict=True):
                shown = torch.view_as_complex(shared) if parameter.is_complex() else shared
                own.append(_swap(parameter, shown.to(parameter.dtype)))
            yield
        finally:
            self._hidden = None
            for parameter, data in zip(self.parameters.values(), own, strict=False):
                _swap(parameter, data)

    def by_name(self, flat: Tensor) -> dict[str, Tensor]:
        """Each parameter's view of an array that is laid out like the residual."""
        views = map(Tensor.view_as, flat.split(self.group.layout.lengths), self._weights())
        return dict(zip(self.parameters, views, strict=True))

    def _write_parameters(self) -> None:
        with self._moving_followers():
            for shared, weight, residual in self._each():
                torch.sub(shared, residual, out=weight)

    @contextmanager
    def _moving_followers(self) -> Iterator[None]:
        """Or an optimizer would rebuild the parameters from its copies, and undo the change."""
        pairs = [
            (follower, local(parameter).detach())
            for parameter in self.parameters.values()
            for follower in self.followers(parameter)
        ]
        for follower, weight in pairs:
            follower.sub_(weight)
        yield
        for follower, weight in pairs:
            follower.add_(weight)

    def _weights(self) -> list[Tensor]:
        return list(map(own_values, self._hidden or self.parameters.values()))

    def _each(self) -> Iterator[tuple[Tensor, Tensor, Tensor]]:
        return zip(self._shared_views, self._weights(), self._residual_views, strict=True)


def _swap(parameter: Tensor, values: Tensor) -> Tensor:
    """Have a parameter hold other values, and return those that it held."""
    if not is_dtensor(parameter):
        earlier, parameter.data = parameter.data, values
        return earlier
    shard = local(parameter).data  # FSDP2 gathers from this memory, so it cannot be exchanged
    earlier = shard.clone()
    shard.copy_(values)
    return earlier
