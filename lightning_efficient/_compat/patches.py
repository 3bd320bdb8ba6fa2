"""The one way in which the package changes an object that it does not own."""

from collections.abc import Callable
from functools import partial
from typing import Any

REASONS: dict[str, str] = {
    # Importing both of Lightning's namespaces
    "log": "Each namespace points the shared rank-zero logger at itself when it is imported. "
    "A LightningModule's own `log` has no switch to turn it off for a rehearsal or a batch's part.",
    "rank_zero_deprecation_category": "Each namespace also sets its own warning class there.",
    "formatwarning": "Each namespace wraps Python's warning format when it is imported.",
    "exec_module": "Python has no hook for the end of an import, such as Lightning's.",
    #
    # Signals
    "_sigterm_notifier_fn": "Lightning's handler communicates, wherever the signal finds a rank.",
    "_slurm_sigusr_handler_fn": "Lightning's handler saves, wherever the signal finds a rank.",
    "_broadcast_sigterm_tensor": "It would send a second flag for each batch.",
    "on_advance_end": "No hook runs once the loop's counters show a batch or an epoch as done.",
    "validation_step": "A precision plugin has no hook in validation.",
    "teardown": "A precision plugin alone is not told which piece is the last to end.",
    #
    # Precision
    "frequency": "No hook of a plugin can keep a step scheduler from stepping after a skip.",
    "found_inf": "A fused optimizer takes the flag that skips its step only as an attribute.",
    "optimizer_state": "No hook surrounds the step by which torch makes an optimizer's state.",
    "load_checkpoint": "A strategy that shards has loaded the optimizers before any hook runs.",
    #
    # Accumulation
    "accumulate_grad_batches": "Lightning takes the length of a window from nowhere else.",
    "training_step": "No hook sees a batch with its loss, or runs in the learning-rate finder. "
    "Only inside DDP's forward pass can a batch run in parts, or stand in for None.",
    "_compiled_call_impl": "A compiled module's parts stay compiled only if they are cut outside.",
    "backward": "No hook can weigh the loss before the plugin and other callbacks act on it.",
    "optimizer_step": "No hook sees the closure, or can keep a window whose last loss is None.",
    "_training_step": "Lightning's loop refuses None from one of several ranks, before any hook.",
    "require_forward_param_sync": "Only this flag of DDP's shows that `manual_backward` reduced.",
    "lightning_efficient_splitters": "A weak table would never free a module that its entry holds.",
    "lightning_efficient_referred": "What a loss function refers to is rewound with the module.",
    "reduce_grads": "FSDP2 has setters for its flags, but shows nobody what the user had set.",
    "all_reduce_grads": "The same.",
    "__getattribute__": "No hook precedes a process group's collectives, and a mode slows all ops. "
    "Nor does one show which attributes of a datamodule or a callback a rehearsed step uses.",
    #
    # Activations
    "forward": "Hooks cannot replace a module's call, nor keep a rehearsal from DDP's reducer.",
    "test_step": "As with the other steps, no pair of hooks surrounds it if it raises.",
    "on_train_batch_start": "Only the strategy's hook follows all those that prepare a step.",
    "grad": "No hook shows that a rehearsed step reads the gradients of the step before it.",
    "rank": "Loggers have no other switch for the calls that a rehearsed step makes on them.",
    "unraisablehook": "Python shows nowhere else that it has dropped a finalizer's interrupt.",
    "unshard": "No hook tells a rehearsal's activations from the weights that FSDP2 gathers.",
    "wait_for_unshard": "The same, for the second half of a gather.",
    "post_forward": "The same, for the shards that FSDP2 keeps on a smaller mesh.",
    "post_backward": "The same, for its reduction, which would also write `.grad`. "
    "Nor does a hook show `.grad` just before FSDP2 adds to it.",
    "pre_forward": "FSDP2 has no switch for a recomputation, which must cast but move no weights.",
    "_training_state": "The same.",
    "_states_to_forward_prefetch": "The same.",
    "_root_pre_forward": "The same.",
    "_register_pre_backward_hook": "The same.",
    "resize_": "FSDP2 frees gathered weights by this method, which is no operator.",
    "_active_ddp_module": "A rehearsed manual step must seem to run in DDP's forward pass.",
    "require_backward_grad_sync": "Its backward passes must seem to be held back by `no_sync`.",
    "gather": "A rehearsed `accumulate` must hear that the other ranks have what this one has.",
    "_in_fabric_backward": "Fabric refuses any backward pass but its own, a rehearsal's too.",
    #
    # Compression
    "clip_gradients": "No hook tells a callback the limit that a module gives `clip_gradients`.",
    "mesh_info": "FSDP2's hook for the all-reduce between replicas cannot take its place.",
    "_root_post_backward_final_callback": "FSDP2 has no hook for the end of its backward pass.",
    "_default_broadcast_coalesced": "DDP broadcasts all buffers or none, and tells nobody when.",
    #
    # Update compression
    "reducer": "Lightning and Fabric set DDP's flags for each pass, so `no_sync` would not hold.",
    "will_sync_module_buffers": "Those flags also decide whether DDP broadcasts buffers.",
    "step": "A GradScaler skips a step without calling any hook of the optimizer.",
    "save_checkpoint": "No callback's hook runs before a save, or at all in one of weights only.",
    "run": "The weights must be equal before the first callback's hook for validation.",
    "on_run_end": "The weights must be equal before the first callback's `on_train_end`.",
    "on_train_epoch_start": "No hook runs just before StochasticWeightAveraging reads the weights.",
    "on_train_batch_end": "No hook runs just before and after WeightAveraging reads the weights.",
    "on_train_epoch_end": "The same, for ModelPruning and for an average that is updated by epoch.",
}
"""Every attribute that is patched, and why no public hook can do the same."""


class _ABSENT:
    """Marks a missing attribute. Unlike an instance, a class stays itself in a copy or a pickle."""


def _set(owner: object, name: str, value: Any) -> None:
    """Write past properties and ``__setattr__``, which would file a value elsewhere."""
    if isinstance(owner, type):  # its `vars` are read-only
        delattr(owner, name) if value is _ABSENT else setattr(owner, name, value)
    elif value is _ABSENT:
        vars(owner).pop(name, None)
    else:
        vars(owner)[name] = value


class Patches:
    """Changes to attributes of objects or classes, which ``restore`` undoes together."""

    def __init__(self) -> None:
        self._applied: list[tuple[object, str, Any, Any]] = []

    def replace(self, owner: object, name: str, value: Any) -> None:
        """Set a plain value. ``restore`` puts the earlier one back, whoever wrote in between."""
        if name not in REASONS:
            raise KeyError(f"Add `{name}` to REASONS before patching it.")
        self._applied.append((owner, name, vars(owner).get(name, _ABSENT), value))
        _set(owner, name, value)

    def wrap(self, owner: object, name: str, wrapper: Callable[..., Any]) -> None:
        """Send calls of a method to ``wrapper(original, *args, **kwargs)``."""
        shadowed = vars(owner).get(name, _ABSENT)
        self.replace(owner, name, _Wrapper(wrapper, getattr(owner, name), shadowed))

    def restore(self) -> None:
        """Undo the changes. A method that somebody has wrapped since keeps their wrapper."""
        while self._applied:
            owner, name, earlier, ours = self._applied.pop()
            if isinstance(ours, _Wrapper):
                ours.call = ours.__wrapped__  # a later wrapper still calls this one
                if vars(owner).get(name) is not ours:
                    continue
                while isinstance(earlier, _Wrapper) and earlier.call is earlier.__wrapped__:
                    earlier = earlier.shadowed
            _set(owner, name, earlier)


class _Wrapper:
    def __init__(
        self, wrapper: Callable[..., Any], original: Callable[..., Any], shadowed: Any
    ) -> None:
        self.__wrapped__ = original  # by this name `inspect.signature` finds it
        self.shadowed = shadowed
        self.call: Callable[..., Any] = partial(wrapper, original)

    def __reduce__(self) -> tuple[Any, ...]:
        """A copy of the owner has the original, since no piece would restore a patch of it."""
        return partial, (self.__wrapped__,)

    def __call__(self, /, *args: Any, **kwargs: Any) -> Any:
        return self.call(*args, **kwargs)
