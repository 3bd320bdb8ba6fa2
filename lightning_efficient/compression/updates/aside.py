"""Putting the residuals aside while the shared weights are in use, and handing them on."""

from collections.abc import Iterable, Iterator, Sequence

from torch import Tensor

from lightning_efficient._shared.peers import Peers
from lightning_efficient.compression.updates import agreement
from lightning_efficient.compression.updates.followers import Followers
from lightning_efficient.compression.updates.values import own_values
from lightning_efficient.compression.updates.weights import SharedWeights


def members(arrays: Iterable[SharedWeights]) -> Iterator[tuple[SharedWeights, int, str]]:
    """Each parameter's array, its index there, and its name."""
    return ((array, *each) for array in arrays for each in enumerate(array.parameters))


def put_aside(
    arrays: Sequence[SharedWeights], followers: Followers, gain: float, peers: Peers | None
) -> None:
    """Make the parameters the shared weights. Only a ``peers`` makes written ones agree."""
    with followers.in_training_mode():
        for array in arrays:
            array.measure()
        written = _written_on_any_rank(arrays, peers) if peers and arrays else {}
        with followers.moving_with(each for array in arrays for each in array.parameters.values()):
            for array in arrays:
                array.write_shared()
            if peers:  # the first rank's, since a mean would not keep a unit norm
                agreement.equalize(written, peers, average=False)
        for array in arrays:
            array.put_aside(gain)
            for pair, average in zip(array.parameters.items(), array.averages, strict=False):
                followers.show_average(*pair, average)


def inherit(earlier: dict[SharedWeights, float], arrays: dict[SharedWeights, float]) -> bool:
    """Take a finished run's residuals, where weights are as it left them. Returns whether any are.

    Each array comes with its outer rate.
    """
    left = [(*each, rate) for array, rate in earlier.items() for each in array.left_behind()]
    # A weight that no exchange has moved would not show that it has been reset with the rest.
    is_intact = not any(has_changed for *_, has_changed, _ in left)
    kept = {
        parameter: (residual, rate)
        for parameter, residual, has_moved, has_changed, rate in left
        if is_intact or (has_moved and not has_changed)
    }
    for array, own_rate in arrays.items():
        for name, own in array.by_name(array.group.residual).items():
            if array.parameters[name] in kept:
                residual, rate = kept[array.parameters[name]]
                own.copy_(residual).mul_(rate / own_rate)
    return bool(kept)


def _written_on_any_rank(arrays: Sequence[SharedWeights], peers: Peers) -> dict[str, Tensor]:
    flags = []
    for array, index, name in members(arrays):
        # A rank that has never stepped a parameter has no copy from which to make its average.
        lacks_copy = bool(array.averages) and not array.followers(array.parameters[name])
        flags += [index in array.writes, index in array.writes.constrained, lacks_copy]
    written, rows = {}, peers.any(flags).view(-1, 3).tolist()
    for (array, index, name), (is_written, is_constrained, lacks_copy) in zip(
        members(arrays), rows, strict=True
    ):
        if is_written:
            array.writes.mark(index, is_constrained=is_constrained)
            written[name] = own_values(array.parameters[name])
            if array.averages:
                written[f"{name} average"] = array.averages[index]
        if lacks_copy:
            array.drop_average(index)
    return written
