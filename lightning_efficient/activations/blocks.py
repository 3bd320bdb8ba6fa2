"""Choosing the modules to recompute: those that the user names, or the repeated blocks."""

from collections import Counter
from collections.abc import Callable, Iterable, Iterator, Sequence

from torch import nn
from torch.nn.utils import parametrize

from lightning_efficient._compat.fsdp_recompute import class_before_sharding
from lightning_efficient._shared.selectors import (
    Selector,
    Selectors,
    check_selectors,
    select_modules,
)

_CONTAINERS = (nn.ModuleList, nn.ModuleDict, nn.Sequential)


def check_modules(modules: Selectors | None) -> tuple[Selector, ...] | None:
    """Read the ``modules`` argument."""
    if modules is None:
        return None
    if not (selectors := check_selectors("modules", modules)):
        raise ValueError("`modules` is empty. Pass None to checkpoint the repeated blocks.")
    return selectors


def choose_blocks(
    model: nn.Module, selectors: Sequence[Selector] | None, *, may_lack: bool = False
) -> dict[str, nn.Module]:
    """Return the blocks by name, in model order. None of them contains another."""
    if selectors is not None:
        return select_modules("modules", model, selectors)
    if (blocks := _repeated_blocks(model)) or may_lack:
        return blocks
    children = ", ".join(name for name, _ in model.named_children()) or "none"
    raise ValueError(
        f"Found no repeated blocks in {type(model).__name__}, whose children are: {children}. "
        "Pass `modules`, with the classes or the names of the submodules to recompute."
    )


def count_layers(model: nn.Module, blocks: Iterable[nn.Module]) -> int:
    """The modules outside the blocks that have parameters of their own."""
    inside = {each for block in blocks for each in block.modules()}
    own = (next(x.parameters(recurse=False), None) for x in model.modules() if x not in inside)
    return sum(each is not None for each in own)


def _repeated_blocks(model: nn.Module) -> dict[str, nn.Module]:
    everywhere = [module for _, module in model.named_modules(remove_duplicate=False)]
    listed = [
        model.get_submodule(path)
        for path, _ in model.named_modules(remove_duplicate=False)
        if path and isinstance(model.get_submodule(path.rpartition(".")[0]), _CONTAINERS)
    ]
    # From the best evidence of a block to the worst: a lone layer has little inside it to drop.
    searches = [(listed, _is_composite), (everywhere, _is_composite), (listed, _has_weights)]
    for candidates, qualifies in searches:
        if found := set(_outermost(model, _repeated(candidates, qualifies))):
            return {path: module for path, module in model.named_modules() if module in found}
    return {}


def _repeated(modules: list[nn.Module], qualifies: Callable[[nn.Module], bool]) -> set[nn.Module]:
    qualified = [module for module in modules if qualifies(module)]
    counts = Counter(map(own_class, qualified))
    return {m for m in qualified if counts[own_class(m)] > 1}


def own_class(module: nn.Module) -> type:
    """The class that a module had before it was sharded or parametrized."""
    if (kind := class_before_sharding(module)) is type(module):
        return parametrize.type_before_parametrizations(module)
    return kind.__bases__[0] if parametrize.is_parametrized(module) else kind


def _outermost(module: nn.Module, blocks: set[nn.Module]) -> Iterator[nn.Module]:
    for child in _layers(module):
        if child in blocks and not _is_stage(child, blocks):
            yield child
        else:
            yield from _outermost(child, blocks)


def _is_stage(module: nn.Module, blocks: set[nn.Module]) -> bool:
    """Whether the module merely strings blocks together, as the stages of a ResNet do."""
    if isinstance(module, nn.Sequential) and all(child in blocks for child in module):
        return True
    return any(
        count > 1
        for container in (module, *module.children())
        if isinstance(container, _CONTAINERS)
        for count in Counter(own_class(m) for m in container.children() if m in blocks).values()
    )


def _layers(module: nn.Module) -> list[nn.Module]:
    return [child for name, child in module.named_children() if name != "parametrizations"]


def _is_composite(module: nn.Module) -> bool:
    return bool(_layers(module)) and _has_weights(module)


def _has_weights(module: nn.Module) -> bool:
    callable_layer = type(module).forward is not nn.Module.forward
    return callable_layer and next(module.parameters(), None) is not None
