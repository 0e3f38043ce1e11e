"""Treats a kernel's settings as lists of items, and divides them between a manifest's top level and its kernels.

A kernel's *effective* settings are those in its own table together with those that it inherits from the top level.
"""

from __future__ import annotations

from collections import Counter
from collections.abc import Collection, Iterable, Mapping, Sequence
from typing import Any, NamedTuple

from kbuild.cuda import commandline, targets
from kbuild.cuda.commandline import Option
from kbuild.project.manifest.native import DEFAULTED_KEYS

Table = dict[str, Any]
# The keys that a build determines for each source, and for the project as a whole.
KERNEL_KEYS = ("depends", "include_dirs", "flags", "targets", "gencode", "linked_into")
PROJECT_KEYS = ("generated", "links")
# The top level's keys that kernels inherit, each with the kernel's key that it adds to.
INHERITED_KEYS = {
    "depends": "depends",
    "include_dirs": "include_dirs",
    "flags": "flags",
    "host_flags": "flags",
    "gencode": "gencode",
}
_MACRO_OPTIONS = ("--define-macro", "--undefine-macro")
# Each use of these adds to the others. Of any other option, the last use wins.
_CUMULATIVE_OPTIONS = (
    *("--compiler-options", "--ptxas-options", "--system-include", "--pre-include", "--include-path", "--Werror"),
    *("--diag-suppress", "--diag-warn", "--diag-error", *commandline.UNLISTED),
)


class Item(NamedTuple):
    """Stands for one flag, folder, target or the like in a setting."""

    text: str  # the same however the item is spelled
    subject: str  # two items of one subject contradict each other
    value: Any  # as the manifest has it

    def __str__(self) -> str:
        is_list_of_words = isinstance(self.value, list) and isinstance(self.value[0], str)
        return " ".join(self.value) if is_list_of_words else self.text


def _order_group(option: Option) -> str:
    """Returns the option's macro, or else its name. The order of two options matters only if this is the same."""
    if option.name in _MACRO_OPTIONS:
        return (option.value or "").partition("=")[0]
    return option.name


def _flag_item(option: Option) -> Item:
    subject = option.joined if option.name in _CUMULATIVE_OPTIONS else _order_group(option)
    return Item(option.joined, subject, list(option.words))


def to_items(key: str, value: Any) -> list[Item]:
    """Splits the value of a manifest's key into items."""
    if key in ("flags", "host_flags"):
        return list(map(_flag_item, commandline.parse(tuple(value))))
    if key == "gencode":
        return [Item("; ".join(map(" ".join, value)), key, value)] if value else []
    if key == "links":
        return [Item(" with ".join([name, *inputs]), name, (name, inputs)) for name, inputs in dict(value).items()]
    if key == "targets":
        value = [arch for spelling in value for arch in targets.expand(spelling)]
    return [Item(text, text, text) for text in value]


def to_value(key: str, items: Iterable[Item]) -> Any:
    """Joins items into the value of a manifest's key. It is the reverse of `to_items`."""
    if key in ("flags", "host_flags", "gencode"):
        return [part for item in items for part in item.value]
    if key == "links":
        return dict(item.value for item in items)
    return [item.value for item in items]


def canonical_form(key: str, items: Sequence[Item]) -> list[str]:
    """Returns a form that is equal for two lists of items if no compiler could tell them apart."""
    if key == "flags":
        options = commandline.parse(tuple(to_value(key, items)))
        return [option.joined for option in sorted(options, key=_order_group)]
    texts = [item.text for item in items]
    return texts if key == "include_dirs" else sorted(texts)


def _inherits(kernel: Mapping[str, Any], top_key: str) -> bool:
    if kernel.get("host"):
        return top_key not in ("flags", "gencode")
    return top_key != "host_flags"


def with_inherited(top: Mapping[str, Any], kernel: Mapping[str, Any]) -> Table:
    """Returns a kernel's effective settings. Its `gencode` and its `DEFAULTED_KEYS` replace the top level's."""
    effective: Table = {key: [] for key in KERNEL_KEYS}
    effective.update({key: top[key] for key in DEFAULTED_KEYS if key in top})
    effective.update(kernel)
    for top_key, key in INHERITED_KEYS.items():
        is_overridden = key == "gencode" and kernel.get(key)
        if _inherits(kernel, top_key) and not is_overridden:
            effective[key] = [*top.get(top_key, ()), *effective[key]]
    return effective


def without_inherited(top: Mapping[str, Any], effective: Mapping[str, Any]) -> Table:
    """Returns the settings that a kernel's own table must hold. It is the reverse of `with_inherited`."""
    table = dict(effective)
    for top_key, key in INHERITED_KEYS.items():
        if _inherits(effective, top_key):
            inherited = {item.text for item in to_items(key, top.get(top_key, ()))}
            table[key] = to_value(key, (item for item in to_items(key, effective[key]) if item.text not in inherited))
    return table


def is_default(top: Mapping[str, Any], kernel: Mapping[str, Any], key: str) -> bool:
    """Tells whether the top level's value of one of the `DEFAULTED_KEYS` says for the kernel what its own does."""
    default = top.get(key)
    if not (isinstance(default, dict) and default):
        return bool(default == kernel.get(key))
    arches = [item.text for item in to_items("targets", kernel["targets"])]
    own = kernel.get(key) or {}
    return all(default.get(arch) == (own.get(arch) if isinstance(own, dict) else own) for arch in arches)


def own_table(top: Mapping[str, Any], effective: Mapping[str, Any], pinned: Collection[str] = ()) -> Table:
    """Returns a kernel's table as it is written. It keeps the `pinned` keys, even where the top level says the same."""
    table = {}
    for key, value in without_inherited(top, effective).items():
        has_default = key in DEFAULTED_KEYS and bool(top.get(key))
        if has_default and is_default(top, effective, key) and key not in pinned:
            continue
        if value or has_default:
            table[key] = value
    return table


def commonest(kernels: Sequence[Mapping[str, Any]], key: str) -> Any:
    """Returns the value of a key that most of the kernels have."""
    values = [kernel.get(key) for kernel in kernels]
    counts = Counter(map(repr, values))
    return max(values, key=lambda value: counts[repr(value)])


def defaults(kernels: Sequence[Mapping[str, Any]]) -> Table:
    """Returns the top level's values of the `DEFAULTED_KEYS`: the commonest ones.

    A ceiling stays with its kernels unless most have it, so that it shows which sources hold the library back.
    """
    top = {}
    for key in DEFAULTED_KEYS:
        value = commonest(kernels, key)
        count = sum(kernel.get(key) == value for kernel in kernels)
        fewest = len(kernels) // 2 + 1 if key == "max_cuda" else min(2, len(kernels))
        if value and count >= fewest:
            top[key] = value
    return top


def _common_flags(item_lists: Sequence[list[Item]], candidates: Sequence[Item]) -> list[Item]:
    """Returns the candidates that every list has exactly once, and could have first without a change of meaning."""
    option_lists = []
    for items in item_lists:
        option_lists.append([option for item in items for option in commandline.parse(tuple(item.value))])
    text_lists = [[option.joined for option in options] for options in option_lists]
    common = [item for item in candidates if all(texts.count(item.text) == 1 for texts in text_lists)]
    group_of = {option.joined: _order_group(option) for option in option_lists[0]}
    unsafe_groups = set()
    for group in {group_of[item.text] for item in common}:
        leading_texts = [item.text for item in common if group_of[item.text] == group]
        for options in option_lists:
            group_texts = [option.joined for option in options if _order_group(option) == group]
            if group_texts[: len(leading_texts)] != leading_texts:
                unsafe_groups.add(group)
                break
    return [item for item in common if group_of[item.text] not in unsafe_groups]


def _common_prefix(item_lists: Sequence[list[Item]]) -> list[Item]:
    prefix = []
    for column in zip(*item_lists, strict=False):
        if len(set(column)) != 1:
            break
        prefix.append(column[0])
    return prefix


def _common_items(key: str, item_lists: Sequence[list[Item]], pinned_texts: Collection[str]) -> list[Item]:
    """Returns the items of one key that can move from all the kernels to the top level."""
    if not item_lists:
        return []
    candidates = [item for item in item_lists[0] if item.text not in pinned_texts]
    if key == "flags":
        return _common_flags(item_lists, candidates)
    if key == "include_dirs":  # their order matters, and the top level's come first
        return _common_prefix([candidates, *item_lists])
    return [item for item in candidates if all(item in items for items in item_lists)]


def in_common(kernels: Sequence[Mapping[str, Any]], pinned: Mapping[str, set[str]] = {}) -> Table:
    """Returns the top level for kernels with these effective settings.

    `pinned` are the items that some kernel's own table holds. They stay there, even if all the kernels have them.
    """
    top = {}
    for top_key, key in INHERITED_KEYS.items():
        item_lists = [to_items(key, kernel[key]) for kernel in kernels if _inherits(kernel, top_key)]
        top[top_key] = to_value(key, _common_items(key, item_lists, pinned.get(top_key, ())))
    return top


def pinned_items(kernels: Iterable[Mapping[str, Any]]) -> dict[str, set[str]]:
    """Returns the texts of the items in the kernels' own tables, as `in_common` takes them."""
    pinned: dict[str, set[str]] = {top_key: set() for top_key in INHERITED_KEYS}
    for kernel in kernels:
        for top_key, key in INHERITED_KEYS.items():
            if _inherits(kernel, top_key) and key != "gencode":
                pinned[top_key].update(item.text for item in to_items(key, kernel.get(key, ())))
    return pinned
