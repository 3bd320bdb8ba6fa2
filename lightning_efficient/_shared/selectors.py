"""Choosing submodules by class or by name."""

import pkgutil
import sys
from collections import Counter
from collections.abc import Sequence
from fnmatch import fnmatchcase
from typing import TypeAlias

from torch import nn

Selector: TypeAlias = type[nn.Module] | str
Selectors: TypeAlias = Selector | Sequence[Selector]

_LISTED_CANDIDATES = 12


def check_selectors(name: str, selectors: Selectors) -> tuple[Selector, ...]:
    """Return one selector, or a collection of them, as a tuple."""
    several = isinstance(selectors, list | tuple | set | frozenset)
    checked = tuple(selectors) if several else (selectors,)  # type: ignore[arg-type]
    for selector in checked:
        is_class = isinstance(selector, type) and issubclass(selector, nn.Module)
        if not (is_class or isinstance(selector, str)):
            raise TypeError(
                f"`{name}` takes module classes and name globs such as 'blocks.*', "
                f"got {selector!r}."
            )
    return checked  # type: ignore[return-value]


def select_modules(
    name: str, model: nn.Module, selectors: Sequence[Selector]
) -> dict[str, nn.Module]:
    """Return the outermost submodules that any selector matches, by name, in model order.

    A string is a glob over submodule names, a class name or a dotted class path. Containers have
    no forward, so a match on one stands for its members.
    """
    submodules = {path: module for path, module in model.named_modules() if path}
    matched: set[str] = set()
    for selector in selectors:
        found = _match(selector, submodules)
        if not found:
            raise ValueError(
                f"`{name}`: {selector!r} matches no submodule of {type(model).__name__}. "
                f"{_describe_candidates(submodules)}"
            )
        matched |= found

    chosen: dict[str, nn.Module] = {}
    for path, module in submodules.items():
        parent = path.rpartition(".")[0]
        if parent in matched and _is_container(submodules[parent]):
            matched.add(path)
        nested = any(path.startswith(f"{outer}.") for outer in chosen)
        if path in matched and not nested and not _is_container(module):
            chosen[path] = module
    return chosen


def _is_container(module: nn.Module) -> bool:
    return type(module).forward is nn.Module.forward


def _match(selector: Selector, submodules: dict[str, nn.Module]) -> set[str]:
    if isinstance(selector, type):
        return {path for path, module in submodules.items() if isinstance(module, selector)}
    by_name = {
        path
        for path, module in submodules.items()
        # torch.compile inserts a level into names that the user never wrote.
        if fnmatchcase(path, selector)
        or fnmatchcase(path.replace("_orig_mod.", ""), selector)
        or any(base.__name__ == selector for base in type(module).__mro__)
    }
    if not by_name and (module_class := _class_at(selector)):
        return _match(module_class, submodules)
    return by_name


def _class_at(path: str) -> type[nn.Module] | None:
    # The package of any class in the model is loaded already, so a mistyped glob imports nothing.
    if path.partition(".")[0] not in sys.modules:
        return None
    try:
        found = pkgutil.resolve_name(path)
    except (ImportError, AttributeError, ValueError):
        return None
    return found if isinstance(found, type) and issubclass(found, nn.Module) else None


def _describe_candidates(submodules: dict[str, nn.Module]) -> str:
    if not submodules:
        return "It has no submodules."
    shallow_first = sorted(submodules, key=lambda path: path.count("."))
    globs = dict.fromkeys(
        ".".join("*" if part.isdigit() else part for part in path.split("."))
        for path in shallow_first
    )
    classes = Counter(type(submodules[path]).__name__ for path in shallow_first)
    counted = [f"{name} ({count})" for name, count in classes.items()]
    return (
        f"Names include: {', '.join(list(globs)[:_LISTED_CANDIDATES])}. "
        f"Classes include: {', '.join(counted[:_LISTED_CANDIDATES])}."
    )
