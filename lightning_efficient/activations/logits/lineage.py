"""Building the logits after all, by making the calls that were put off."""

import weakref
from collections.abc import Callable, Sequence
from dataclasses import dataclass, field

import torch
from torch import Tensor
from torch.autograd.graph import saved_tensors_hooks

from lightning_efficient.activations.logits.chunks import ChunkWatcher


@dataclass(eq=False)
class Family:
    """All that comes from one product. It is built together, so that views see later writes.

    Attributes:
        built_by: The name of the call that needed the logits whole, once one has.
        is_reduced: Whether any rows were reduced in chunks.
        has_gradient: Whether such a reduction has one, which passes the logits by.
        is_written: Whether they were changed in place in a way that autograd sees.
    """

    classes: int
    width: int
    watch: ChunkWatcher
    members: list["weakref.ref[Member]"] = field(default_factory=list)
    built_by: str | None = None
    is_reduced: bool = False
    has_gradient: bool = False
    is_written: bool = False

    def absorb(self, other: "Family") -> None:
        """Two products have met, as the base of a LoRA head and its adapter do."""
        for member in filter(None, (each() for each in other.members if other is not self)):
            member.family = self
            self.members.append(weakref.ref(member))
        self.has_gradient |= other.has_gradient


class Member:
    """One tensor that was put off. ``make`` computes it from its parents' values."""

    def __init__(
        self, family: Family, make: Callable[..., Tensor], parents: Sequence["Member"] = ()
    ) -> None:
        self.family: Family = family
        for parent in parents:
            family.absorb(parent.family)
        self._make, self._parents, self.number = make, parents, len(family.members)
        self._has_graph = not torch.is_inference_mode_enabled()
        self.value: Tensor | None = None
        family.members.append(weakref.ref(self))

    def built(self, cause: str) -> Tensor:
        """The real tensor, with the graph that it would have had."""
        if self.value is None:
            self.family.built_by = cause
            # A checkpoint around this call would not see them saved again in its second run.
            with saved_tensors_hooks(Tensor.detach, lambda saved: saved):
                for member in filter(None, (each() for each in self.family.members)):
                    member._build()
        assert self.value is not None
        return self.value

    def _build(self) -> None:
        if self.value is None:
            with torch.inference_mode(not self._has_graph):  # or else it turns gradients on
                self.value = self._make(*(each.value for each in self._parents))
            self._parents = ()  # which may now be freed, as they would have been
            del self._make
