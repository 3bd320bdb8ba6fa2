"""Making a module recompute its activations, and undoing that."""

import functools
import sys
import warnings
from collections.abc import Callable, Sequence
from types import ModuleType
from typing import Any, TypeAlias

import torch
from torch import Tensor, nn
from torch.autograd.graph import register_multi_grad_hook
from torch.nn.parameter import is_lazy
from torch.utils.checkpoint import checkpoint

from lightning_efficient._compat import torch_ops
from lightning_efficient._compat.fsdp import units_among
from lightning_efficient._compat.fsdp_recompute import forward_passes
from lightning_efficient._compat.patches import Patches
from lightning_efficient._shared.generators import accessor_of
from lightning_efficient._shared.tensors import is_plain, tensors_in
from lightning_efficient._shared.trees import leaves
from lightning_efficient._shared.write_history import WriteHistory
from lightning_efficient.activations.recompute import Recomputation, nesting
from lightning_efficient.activations.selective import KeptResults, OperatorKey
from lightning_efficient.activations.verify import OnFailure

Choice: TypeAlias = frozenset[OperatorKey] | None
"""The operators whose results a block keeps while it recomputes the rest. None keeps all."""

KEEP: Choice = None
RECOMPUTE: Choice = frozenset()

TURN_OFF_OWN_CHECKPOINTS = (
    "Turn it off (in a Hugging Face model, with `gradient_checkpointing_disable()`, or "
    "`activation_checkpointing_disable()` in newer releases)"
)
_HIDDEN_DROPOUT = (
    "cuDNN keeps the dropout state of its recurrent layer hidden, so it cannot be replayed"
)
_STACK_LAYERS = "Stack single layers with `nn.Dropout` between them"


class _NotTraced(Exception):
    """After a graph break, torch's checkpoint would run a block twice without rewinding it."""


class CheckpointedForward:
    """Stands in for a module's ``forward``.

    A wrapper module would rename the parameters, and a closure would tie deep copies to the
    original, so this is an object that is copied and pickled along with its module.

    Attributes:
        choice: What the block recomputes.
        is_excluded: Whether it has proved impossible to recompute, and keeps everything.
        has_own_checkpoint: Whether the model was seen to use torch's checkpoint on it too.
        has_gradients: Whether any call so far has had gradients on. None before the first.
        watch_input: Is told the shape of each call's input, and may change ``choice`` in time.
        on_failure: As for ``Recomputation``.
    """

    watch_input: Callable[[tuple[int, ...]], None] | None = None
    on_failure: OnFailure | None = None
    _is_hidden = False

    def __init__(self, name: str, module: nn.Module) -> None:
        self.is_excluded = self.has_own_checkpoint = False
        self.has_gradients: bool | None = None
        self._name, self._module = name, module
        self._shadowed: Callable[..., Any] | None = vars(module).get("forward")
        self._patches = Patches()
        self._users: list[bool] = []  # for each handle, whether it wants verification
        self._history = WriteHistory()
        self._recomputation: Callable[..., Recomputation] | None = None
        self._lazy = _is_lazy(module)
        self._stateless = _is_stateless(module)
        self._recurrent: list[nn.RNNBase] | None = None
        self._submodules: Sequence[nn.Module] | None = None
        self._units: Sequence[nn.Module] = ()
        self._find_units()
        self.choose(RECOMPUTE)

    def __getstate__(self) -> dict[str, Any]:
        return vars(self) | {"watch_input": None, "on_failure": None}

    def __setstate__(self, state: dict[str, Any]) -> None:
        """A saved checkpoint holds wrapped modules if they are among the hyperparameters."""
        if isinstance(state.get("_patches"), Patches):
            vars(self).update(state)
            return
        # Earlier releases saved other attributes. The module is still empty at this point.
        old = {name.lstrip("_"): value for name, value in state.items()}
        name = old.get("name", type(old["module"]).__name__)
        vars(self).update(vars(CheckpointedForward(name, nn.Module())))
        self._module, self._shadowed, self._submodules = old["module"], old["shadowed"], None
        self._lazy, self._stateless = old["lazy"], old["stateless"]
        self._users = old.get("users", [True])
        self.choose(old["choice"])

    @classmethod
    def attach(cls, name: str, module: nn.Module, verify: bool) -> "CheckpointedForward":
        """Wrap the module, unless it is wrapped already. Each call needs its own ``detach``."""
        forward = vars(module).get("forward")
        if not isinstance(forward, cls):
            forward = cls(name, module)
            forward._patches.replace(module, "forward", forward)
        forward._users.append(verify)
        return forward

    def detach(self, verify: bool) -> None:
        """Restore the module, unless another handle still checkpoints it."""
        self._users.remove(verify)
        # Whoever has wrapped the forward since then keeps their wrapper, and still calls this one.
        self.choose(RECOMPUTE if self._users else KEEP)
        if not self._users and vars(self._module).get("forward") is self:
            self._patches.restore()

    def hide(self) -> None:
        """Take it off the module until ``show``, unless others rely on it."""
        if len(self._users) == 1 and vars(self._module).get("forward") is self:
            self._patches.restore()
            self._is_hidden = True

    def show(self) -> None:
        """Undo that."""
        if self._is_hidden:
            self._shadowed, self._is_hidden = vars(self._module).get("forward"), False
            self._patches.replace(self._module, "forward", self)

    def choose(self, choice: Choice) -> None:
        """Set what the block recomputes."""
        self.choice = KEEP if self.is_excluded else choice
        self._kept_operators = set(self.choice or ())
        self._is_new_choice = True

    def exclude(self) -> None:
        """Keep everything from now on, whatever is chosen."""
        self.is_excluded = True
        self.choose(KEEP)

    def rehearse_with(self, recomputation: Callable[..., Recomputation] | None) -> None:
        """Make calls with this class, and without verification, until None is given."""
        self._recomputation = recomputation

    @property
    def __wrapped__(self) -> Callable[..., Any]:
        """The module's own forward, under the name by which ``inspect.signature`` finds it."""
        if self._shadowed is not None:
            return self._shadowed
        bound: Callable[..., Any] = type(self._module).forward.__get__(self._module)
        return bound

    def __call__(self, /, *args: Any, **kwargs: Any) -> Any:
        if not torch.compiler.is_compiling():
            self.has_gradients = self.has_gradients or torch.is_grad_enabled()
            self._find_units()
            if self.watch_input is not None:
                self.watch_input(shape_of_input(args, kwargs))
        if self._units and self._users and torch.is_grad_enabled():
            return self._call_around_units(args, kwargs)
        if self.choice is KEEP:
            return self._forward(*args, **kwargs)
        if not torch.is_grad_enabled():
            if self._recomputation is not None:  # a reentrant checkpoint turns gradients off
                self.has_own_checkpoint |= torch_ops.in_torch_checkpoint()
            return self._forward(*args, **kwargs)
        if not torch.compiler.is_compiling():
            return self._checkpoint(args, kwargs)
        if self._stateless and all(map(_is_immutable, (*args, *kwargs.values()))):
            return self._checkpoint_compiled(args, kwargs)
        return self._checkpoint_uncompiled(args, kwargs)

    def _checkpoint_compiled(self, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Any:
        """The compiler understands torch's own function, which is exact for what it traces."""
        try:
            forward = functools.partial(self._traced_forward, **kwargs)
            return checkpoint(forward, *args, use_reentrant=False)
        except _NotTraced:
            pass  # leaving the handler frees the frames that hold torch's hooks
        return self._checkpoint_uncompiled(args, kwargs)

    def _traced_forward(self, /, *args: Any, **kwargs: Any) -> Any:
        if not torch.compiler.is_compiling():
            raise _NotTraced
        return self._forward(*args, **kwargs)

    def _forward(self, /, *args: Any, **kwargs: Any) -> Any:
        if self._shadowed is not None:
            return self._shadowed(*args, **kwargs)
        return type(self._module).forward(self._module, *args, **kwargs)

    def _find_units(self) -> None:
        """For each call, because the block's modules may be sharded after it was wrapped."""
        if self._submodules is None:
            self._submodules = list(self._module.modules())[1:]
        self._units = units_among(self._submodules)

    @torch.compiler.disable  # type: ignore[untyped-decorator]
    def _call_around_units(self, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Any:
        if self.choice is KEEP:
            return _gathered_together(self._units, lambda: self._forward(*args, **kwargs))
        return _gathered_together(self._units, lambda: self._checkpoint(args, kwargs))

    @torch.compiler.disable  # type: ignore[untyped-decorator]
    def _checkpoint_uncompiled(self, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Any:
        self._find_units()
        if self._units:
            return self._call_around_units(args, kwargs)
        return self._checkpoint(args, kwargs)

    @torch_ops.hidden_from_compiler
    def _checkpoint(self, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Any:
        self._lazy = self._lazy and _is_lazy(self._module)  # initialization must happen only once
        if self._recurrent is None:
            self._recurrent = [m for m in self._module.modules() if isinstance(m, nn.RNNBase)]
        if any(map(_hides_its_dropout, self._recurrent)):
            self.exclude()
            warn_unwrapped(self._name, _HIDDEN_DROPOUT, _STACK_LAYERS)
        if self._lazy or self.is_excluded or nesting.inside_block:
            return self._forward(*args, **kwargs)
        if torch_ops.in_function_transform():
            return self._forward(*args, **kwargs)
        kept = None
        if self._kept_operators:
            kept = KeptResults(self._kept_operators, verify=self._is_new_choice)
        verifies = self._recomputation is None and any(self._users)
        call = (self._recomputation or functools.partial(Recomputation, self._name))(
            self._module, self._forward, self._history, kept, verifies, self._units
        )
        call.on_failure = self.on_failure
        output = call.run(args, kwargs)
        self._is_new_choice = False
        if call.met_torch_checkpoint and not self.has_own_checkpoint:
            self.has_own_checkpoint = True
            warnings.warn(
                f"The model's own activation checkpointing is already on in or around its "
                f"{type(self._module).__name__} blocks, which adds time and saves little more. "
                f"{TURN_OFF_OWN_CHECKPOINTS}, or leave those blocks out of `modules`.",
                stacklevel=1,
            )
        return output


class _Discarded:
    """Takes the place of classes that the wrapped modules of earlier releases held."""


_moved = ModuleType("moved", "Two modules of those releases, as far as unpickling needs them.")
vars(_moved).update(dict.fromkeys(("Patches", "_ABSENT", "History"), _Discarded))
sys.modules["lightning_efficient._patches"] = _moved
sys.modules["lightning_efficient.activations.history"] = _moved


def shape_of_input(args: Sequence[Any], kwargs: dict[str, Any]) -> tuple[int, ...]:
    """That of a call's first dense tensor."""
    first = next(filter(is_plain, tensors_in((*args, *kwargs.values()))), None)
    return () if first is None else tuple(first.shape)


def warn_unwrapped(name: str, cause: str, fix: str) -> None:
    """Say that a block keeps its activations."""
    warnings.warn(
        f"`{name}` is left unwrapped and keeps its activations: {cause}. {fix}, or leave the "
        "block out of `modules`.",
        stacklevel=1,
    )


def _hides_its_dropout(layer: nn.RNNBase) -> bool:
    draws = layer.training and layer.dropout > 0 and layer.num_layers > 1
    return draws and torch.backends.cudnn.enabled and next(layer.parameters()).is_cuda


def _is_lazy(module: nn.Module) -> bool:
    return any(map(is_lazy, (*module.parameters(), *module.buffers())))


def _is_stateless(module: nn.Module) -> bool:
    if any(hasattr(m, "metric_state") or isinstance(m, nn.RNNBase) for m in module.modules()):
        return False
    return not any(
        not isinstance(leaf, nn.Parameter) if isinstance(leaf, Tensor) else accessor_of(leaf)
        for leaf in leaves(module)
    )


def _is_immutable(value: object) -> bool:
    if isinstance(value, tuple):
        return all(map(_is_immutable, value))
    # A tuple, because the compiler of torch 2.9 cannot trace a union of types.
    return value is None or isinstance(value, (Tensor, bool, int, float, str))


def _gathered_together(units: Sequence[Any], call: Callable[[], Any]) -> Any:
    """Make a block's call, and gather the units that it ran as soon as its backward pass starts.

    Units are the modules inside the block that ``fully_shard`` was called on. A recomputation needs
    them all at once, and each stays for its own backward pass. A block that keeps its activations
    does the same, so ranks pair their collectives whatever each has chosen.
    """
    before = list(map(forward_passes, units))
    output = call()
    ran = [unit for unit, count in zip(units, before, strict=True) if forward_passes(unit) > count]

    def gather(_: object) -> None:
        for unit in ran:
            unit.unshard()

    results = [leaf for leaf in leaves(output) if isinstance(leaf, Tensor) and leaf.grad_fn]
    register_multi_grad_hook(results, gather, mode="any")
    return output
