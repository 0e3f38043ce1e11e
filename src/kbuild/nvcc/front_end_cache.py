"""Chooses the cache keys for cudafe++ and cicc, whose results depend on more or less of their preprocessed text."""

from __future__ import annotations

import functools
import os
from collections.abc import Sequence

from kbuild.cuda import module_id
from kbuild.nvcc import relocation
from kbuild.nvcc.dryrun import Step, StepKind
from kbuild.nvcc.step_context import Restored, StepContext
from kbuild.system.processes import Finished


class FrontEndCache:
    """Stores a front end's result under the least specific key for which it is valid.

    The keys stand for the text's tokens, for its lines and columns in any checkout, and for this exact text here.
    """

    def __init__(
        self, context: StepContext, step: Step, outputs: Sequence[str], *, records_lines: bool, extra: object = None
    ) -> None:
        """Takes whether the outputs' line numbers matter, and anything `extra` that every key must cover."""
        self._context = context
        self._step = step
        self._outputs = outputs
        self._records_lines = records_lines
        self._extra = extra
        self._text = context.text(step.input(".ii"))
        self._id_file = step.value(module_id.FILE) or ""
        self._generates_id = module_id.GENERATE in step.words

    def _key(self, *inputs: object) -> str:
        return self._context.key(self._step, len(self._outputs), self._extra, *inputs)

    @functools.cached_property
    def _given_id(self) -> bytes:
        return b"" if self._generates_id else self._context.read(self._id_file)

    @functools.cached_property
    def _id_in_keys(self) -> object:
        """Returns what a key needs so that a result with a module id in it can be given this checkout's id."""
        if self._context.can_replace_id(self._step):
            return os.fsdecode(self._context.without_id_parts(self._given_id))
        return [os.fsdecode(self._given_id), self._context.source_location(self._step)]

    @property
    def _ignores_layout(self) -> bool:
        return self._text.can_move and not self._records_lines

    def _tokens_key(self, *, holds_id: bool, seed: str = "") -> str:
        return self._key("tokens", self._text.tokens, self._id_in_keys if holds_id else None, seed)

    def _layout_key(self, seed: str) -> str:
        return self._key("layout", self._text.layout, self._id_in_keys, seed)

    def _exact_key(self, seed: str) -> str:
        return self._key("text", self._text.digest, self._context.text_location(self._step), self._id_in_keys, seed)

    @property
    def _seeds(self) -> list[str]:
        """Lists the values that `StepContext.seed_for` may have had. cudafe++'s random ids are made repeatable."""
        may_draw_an_id = self._generates_id and self._step.kind is StepKind.DEVICE
        return ["", self._context.id_seed] if may_draw_an_id else [""]

    @functools.cached_property
    def _tokens_keys(self) -> list[str]:
        if not self._ignores_layout:
            return []
        return [self._tokens_key(holds_id=False), *(self._tokens_key(holds_id=True, seed=seed) for seed in self._seeds)]

    def restore(self) -> Restored | None:
        """Writes the outputs of an earlier run, as this checkout needs them. Returns None on a miss."""
        keys = list(map(self._exact_key, self._seeds))
        if self._text.can_move and self._context.location(self._text).has_plain_paths:
            keys += map(self._layout_key, self._seeds)
        return self._context.restore([*keys, *self._tokens_keys], self._step, self._outputs)

    def ignored_lines(self, restored: Restored) -> bool:
        """Tells whether the restored outputs may have other line numbers and paths than the text has."""
        return restored.key in self._tokens_keys

    def store(self, finished: Finished, *, holds_id: bool, needs_lines: bool = False) -> str:
        """Stores the result, and returns its key. `needs_lines` says that a later step's diagnostics name its lines."""
        context = self._context
        used_id = module_id.read(self._id_file)
        has_expected_id = not holds_id or used_id.startswith(context.id_parts[0])
        messages = finished.stdout + finished.stderr
        ptx = context.read(self._step.output) if self._step.output.endswith(".ptx") else b""
        seed = context.seed_for(self._step, used_id) if holds_id else ""
        relocatable_text = None
        if has_expected_id and self._ignores_layout and not messages and not needs_lines:
            key = self._tokens_key(holds_id=holds_id, seed=seed)
        elif has_expected_id and relocation.can_relocate(context.location(self._text), self._text, messages, ptx):
            key = self._layout_key(seed)
            relocatable_text = self._text
        else:
            key = self._exact_key(seed)
        context.store(key, self._step, finished, self._outputs, relocatable_text)
        return key
