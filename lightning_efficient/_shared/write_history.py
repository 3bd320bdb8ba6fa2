"""Recording a tensor's value at the least cost, by learning which tensors a model writes."""

import enum
from operator import attrgetter
from typing import Any, NamedTuple, NoReturn, TypeAlias

from torch import Tensor, nn

from lightning_efficient._compat import torch_ops
from lightning_efficient._shared.tensors import bits_of, checksum, is_freed, tensors_in
from lightning_efficient._shared.trees import ContainerSnapshot

SMALL = 2**14
"""Up to this many elements, a copy is cheaper than finding out whether one is needed."""
# Above this many elements, a frozen parameter is taken for a weight until it is seen to change.
_LARGE = 2**20
_LARGEST_HOST_COPY = 2**26  # bytes
_FIRST_CALLS = 3

_requires_grad = attrgetter("requires_grad")

Place: TypeAlias = tuple[str, int]
"""A tensor's description, and how many before it in the snapshot have the same one."""


class Method(enum.Enum):
    """How a tensor is recorded. Only a copy survives a write: the others merely show it."""

    COPY = enum.auto()
    TRIAL_COPY = enum.auto()
    """It is dropped if the call leaves the tensor alone."""
    TRIAL_COPY_ON_HOST = enum.auto()
    COPY_WHEN_REWOUND = enum.auto()
    """For a rehearsal, which begins at once and leaves the tensor itself alone."""
    CHECKSUM = enum.auto()
    """Unlike the version counter, it shows a write through ``.data``."""
    VERSION = enum.auto()
    REFERENCE = enum.auto()
    """For a tensor that cannot be read. A write is an error only if the old value is needed."""


class HeldTensor:
    """A tensor's value at one moment.

    Attributes:
        value: The copy if ``copied``, and otherwise the tensor's own memory.
    """

    __slots__ = (
        *("_checksum", "_is_result", "_parameter", "_requires_grad"),
        *("copied", "method", "place", "value", "version"),
    )

    value: Tensor

    def __init__(self, tensor: Tensor, place: Place, method: Method) -> None:
        self.place, self.method, self._requires_grad = place, method, tensor.requires_grad
        self._parameter = tensor if type(tensor) is nn.Parameter else None
        self._is_result = not tensor.is_leaf and method is not Method.REFERENCE
        self._checksum = checksum(tensor) if method is Method.CHECKSUM else None
        self.share(tensor)
        if method is Method.COPY or method is Method.TRIAL_COPY:
            self.value, self.copied = self.value.clone(), True
        elif method is Method.TRIAL_COPY_ON_HOST:
            self.value, self.copied = self.value.to("cpu", copy=True), True

    def share(self, tensor: Tensor) -> None:
        """Refer to ``tensor``, which has the same value, in place of a copy."""
        # Detached, because a graph that held on to itself could never be freed.
        self.value = tensor if tensor is self._parameter else tensor.detach()
        self.version, self.copied = torch_ops.version(tensor), False

    def has_changed(self, original: Tensor) -> bool:
        """Whether the tensor has been written, as far as the method shows."""
        if torch_ops.version(original) != self.version:
            return self.method is not Method.REFERENCE
        if self._checksum is not None:
            return not (is_freed(original) or self._checksum.equal(checksum(original)))
        return self.copied and self.method is not Method.COPY and self._differs(original)

    def write_back(self, original: Tensor) -> None:
        """Give the tensor itself the copy's value."""
        if self.copied and self._differs(original):
            if original.shape != self.value.shape:  # as when an observer of quantization first runs
                original.resize_(self.value.shape)
            original.data.copy_(self.value)

    def stand_in(self, block: str) -> Tensor:
        """A tensor with the recorded value, which the named block may change if it was copied."""
        if self.copied or self.method is Method.COPY_WHEN_REWOUND:
            if self._parameter is not None:
                stand_in = nn.Parameter(self.value.clone(), requires_grad=False)
                vars(stand_in).update(vars(self._parameter))
                return stand_in
            return self.value.detach().requires_grad_(self._requires_grad).clone()
        if torch_ops.version(self.value) != self.version:
            lost = self.value.detach().to("meta").as_subclass(_Overwritten)
            vars(lost)["message"] = (
                f"{self.place[0]} was changed in place after the forward pass read it, so "
                f"`{block}` cannot be recomputed. Make that change out of place (`x = x + y` for "
                "`x += y`, `use_cache=False` for a static cache), or leave the block out of "
                "`modules`."
            )
            return lost
        if self._parameter is not None:
            return self.value
        leaf = self.value.detach().requires_grad_(self._requires_grad)
        # Autocast would keep a leaf and its cast, for as long as it is open around a backward pass.
        return leaf.view_as(leaf) if self._is_result else leaf

    def _differs(self, original: Tensor) -> bool:
        if is_freed(original):
            return False
        return not bits_of(original).to(self.value.device).equal(bits_of(self.value))


class _Overwritten(Tensor):
    """Stands for a value that is lost. That is an error only if the block uses it."""

    @classmethod
    def __torch_function__(
        cls, func: Any, types: Any, args: Any = (), kwargs: Any = None
    ) -> NoReturn:
        tensors = tensors_in((args, *(kwargs or {}).values()))
        raise RuntimeError(next(vars(t)["message"] for t in tensors if isinstance(t, cls)))


class Walk(NamedTuple):
    """All that was found in a model without state of its own, which holds until something moves."""

    containers: ContainerSnapshot
    weights: list[Tensor]
    seen: dict[int, Any]


class WriteHistory:
    """What one snapshot of a model leaves to the next, so that the next has less to record.

    Args:
        for_retries: Record as little as will do. Memory is short, and few snapshots are used.

    Attributes:
        calls: How many have been recorded.
        walk: The last walk through the model, if it has no state of its own.
    """

    def __init__(self, *, for_retries: bool = False) -> None:
        self.for_retries, self.calls = for_retries, 0
        self.walk: Walk | None = None
        self._is_mostly_frozen = False
        self._written: set[Place] = set()

    def __getstate__(self) -> dict[str, Any]:
        return vars(self) | {"walk": None}

    @property
    def is_new(self) -> bool:
        """Whether the next call is one of the first, which can afford slow checks."""
        return self.calls < _FIRST_CALLS

    def valid_walk(self) -> Walk | None:
        """``walk``, if nothing in it has been moved or frozen since."""
        walk = self.walk
        if walk and walk.containers.is_unchanged() and all(map(_requires_grad, walk.weights)):
            return walk
        return None

    def method_for(self, tensor: Tensor, place: Place, is_input: bool) -> Method:
        """A large tensor is copied in the first call, and then only if it was seen to change."""
        if place in self._written:
            return Method.COPY
        is_small, is_weight = tensor.numel() <= SMALL, type(tensor) is nn.Parameter
        if self.for_retries:
            if is_small and not is_weight:
                return Method.COPY
            is_tried = not self.calls and (is_small or not is_weight)
            fits = is_tried and tensor.nbytes <= _LARGEST_HOST_COPY
            return Method.TRIAL_COPY_ON_HOST if fits else Method.VERSION
        if is_small and not (is_input or tensor.requires_grad):
            return Method.COPY
        if not (self.calls or (is_weight and tensor.numel() > _LARGE)):
            return Method.TRIAL_COPY
        if is_input or (self._is_spot_checked(tensor) and not _is_due(self.calls)):
            return Method.VERSION
        return Method.CHECKSUM

    def note_write(self, held: HeldTensor, original: Tensor) -> None:
        """Have the tensor in this place copied from now on."""
        is_silent = torch_ops.version(original) == held.version
        if is_silent and self._is_spot_checked(original) and not _is_due(self.calls - 1):
            raise RuntimeError(
                f"{held.place[0]} is written through `.data`, which may have begun unnoticed "
                "and made recent steps inexact. Register it as a buffer, or write it "
                "under `torch.no_grad()` without `.data`."
            )
        self._written.add(held.place)

    def note_call(self, weights: list[Tensor]) -> None:
        """Count a call of a model with these parameters."""
        if _is_due(self.calls):
            balance = sum(w.numel() * (1 if w.requires_grad else -1) for w in weights)
            self._is_mostly_frozen = balance < 0
        self.calls += 1

    def _is_spot_checked(self, tensor: Tensor) -> bool:
        # Comparing checksums waits for an accelerator, which would slow all fine-tuning down.
        return self._is_mostly_frozen and type(tensor) is nn.Parameter and not tensor.is_cpu


def _is_due(calls: int) -> bool:
    return calls < 4 or calls.bit_count() == 1
