"""The rungs that spare cicc, for one target: its tokens, and its device code."""

from __future__ import annotations

import functools
import math
import os
from pathlib import Path
from typing import NamedTuple

from kbuild.cache.item import Stored
from kbuild.cuda import module_id
from kbuild.nvcc import cicc_ir, step_options, stub
from kbuild.nvcc.cicc_ir import Probe
from kbuild.nvcc.dryrun import Kind, Step
from kbuild.nvcc.preprocessed import Text
from kbuild.nvcc.rungs import Rung
from kbuild.nvcc.step_context import Done, Workbench
from kbuild.system import files
from kbuild.system.processes import Finished


class Thrift(NamedTuple):
    """When the front end is worth a run of its own."""

    heavy: float = 14  # before it has been timed: if the compile took this many times as long as the preprocessor
    share: float = 0.6  # afterwards: if it took at most this share of the compile


class _Timing(NamedTuple):
    """Of a unit's last compile, in seconds."""

    front_end: float
    whole: float
    holds_id: bool


class Cicc:
    """One run of cicc, or whatever spares it."""

    def __init__(self, bench: Workbench, step: Step, thrift: Thrift) -> None:
        self._bench = bench
        self._step = step
        self._thrift = thrift
        self._text = Text(bench.read(step.input(".ii")))
        self._can_move = self._text.can_move and not step_options.records_lines(step)
        self._id_file = step.value(module_id.FILE) or ""
        self._makes_id = module_id.GENERATE in step.words
        self._is_lto = step_options.is_lto(step)
        self._stub = step.value(stub.OPTION) if bench.script.of_kind(Kind.HOST) else None
        shared_id = self._id_file if self._makes_id and len(bench.script.of_kind(Kind.DEVICE)) > 1 else None
        self._outputs = [path for path in (step.output, step.value("-olto"), self._stub, shared_id) if path]
        self._compiled: Finished | None = None
        self._probed: Probe | None = None

    @functools.cached_property
    def _given_id(self) -> bytes | None:
        return None if self._makes_id else self._bench.read(self._id_file)

    @functools.cached_property
    def _own_seed(self) -> str:
        """Keeps an id that cicc draws from being used for another unit that may be linked with this one."""
        return self._bench.id_seed(self._step) if self._makes_id and step_options.is_relocatable(self._step) else ""

    def _key(self, *inputs: object) -> str:
        return self._bench.key(self._step, len(self._outputs), *inputs)

    def _holds_id(self) -> bool:
        """LTO's output cannot be searched."""
        used = module_id.read(self._id_file)
        return self._is_lto or any(module_id.is_in(self._bench.read(path), used) for path in self._outputs)

    @functools.cached_property
    def _text_keys(self) -> list[str]:
        """For a result that is of these very lines, of this place, and of any."""
        place = [self._bench.place(self._step), os.fsdecode(self._given_id or b""), self._own_seed]
        exact = self._key("text", files.digest(self._text.content), place)
        if not self._can_move:
            return [exact]
        return [exact, self._key("tokens", self._text.tokens, place), self._key("tokens", self._text.tokens)]

    def _store_by_text(self, finished: Finished) -> None:
        index = 0 if not self._can_move or not finished.is_silent else 1 if self._holds_id() else 2
        self._bench.store(self._text_keys[index], self._step, finished, self._outputs)

    def _probe(self) -> Probe:
        if self._probed is None and self._can_move:
            text = cicc_ir.with_every_branch(self._text.on_line_one())
            self._probed = cicc_ir.probe_anywhere(self._bench, self._step, text)
        elif self._probed is None:
            text = cicc_ir.with_every_branch(self._text.content)
            self._probed = cicc_ir.probe(self._bench, self._step, text, module_id.PLACEHOLDER)
        return self._probed

    def _code_key(self, held_id: bytes | None) -> str:
        """An id that cicc draws at random is as good as any other that it could have drawn."""
        probe = self._probe()
        held = None if held_id is None else os.fsdecode(module_id.fixed_part(held_id) if self._makes_id else held_id)
        seed = self._own_seed if held_id and module_id.is_random(held_id) else ""
        place = None if self._can_move else self._bench.place(self._step)
        stubs = self._stub and files.digest(stub.without_lines(probe.stub))
        return self._key("device code", probe.code, stubs, held, seed, place)

    @functools.cached_property
    def _timing(self) -> _Timing | None:
        stored = self._bench.cache.get(self._key("timing"))
        return stored and _Timing(**stored.facts)

    @functools.cached_property
    def _on_the_real_lines(self) -> Probe:
        return cicc_ir.probe(self._bench, self._step, self._text.content, self._given_id)

    def _renew_the_stub(self) -> bool:
        """A restored one names the lines of the past. Only debug information needs today's, which may fail."""
        if not self._stub or not stub.has_lines(restored := self._bench.read(self._stub)):
            return True
        script = self._bench.script
        is_included = any(one.value(stub.OPTION) == os.path.basename(self._stub) for one in script.of_kind(Kind.SPLIT))
        needs_lines = is_included and any(map(step_options.records_lines, script.of_kind(Kind.HOST)))
        renewed = self._on_the_real_lines.stub if needs_lines else stub.without_lines(restored)
        Path(self._stub).write_bytes(renewed)
        return bool(renewed)

    def _by_device_code(self, timing: _Timing) -> Finished | None:
        probe = self._probe()
        if not probe.code:
            return None
        restored = self._bench.restore([self._code_key(None)], self._step, self._outputs)
        used_id = module_id.PLACEHOLDER
        if not restored and (timing.holds_id or not self._makes_id):
            used_id = self._given_id or self._on_the_real_lines.module_id
            restored = self._bench.restore([self._code_key(used_id)], self._step, self._outputs) if used_id else None
        said = self._on_the_real_lines if restored and not probe.finished.is_silent else probe
        if not restored or not said.code:
            return None
        if not os.path.exists(self._id_file):
            files.write_atomically(self._id_file, used_id, sync=False)
        return restored._replace(stdout=said.finished.stdout, stderr=said.finished.stderr)

    def climb(self) -> Done:
        bench, step = self._bench, self._step
        if (reason := bench.why_not_stored(step)) or not self._id_file or step_options.is_debug(step):
            return Done(bench.run(step), unstored=reason)
        if (restored := bench.restore(self._text_keys, step, self._outputs)) and self._renew_the_stub():
            return Done(restored, Rung.TOKENS)
        timing = None if self._is_lto else self._timing
        if timing and self._pays(timing) and (restored := self._by_device_code(timing)) and self._renew_the_stub():
            self._store_by_text(restored)
            return Done(restored, Rung.DEVICE_CODE)
        finished = bench.run(step)
        if finished.status == 0:
            self._compiled = finished
            self._store_by_text(finished)
        return Done(finished)

    def _pays(self, timing: _Timing) -> bool:
        return timing.front_end <= self._thrift.share * timing.whole

    def prepare_for_next_time(self, preprocessing: float, assembling: float) -> None:
        """Stores a compile's result under its device code, if that is likely to pay. The arguments are seconds."""
        if self._compiled is None or self._is_lto:
            return
        whole = self._compiled.seconds + assembling
        if not self._probed and self._timing and not self._pays(self._timing._replace(whole=whole)):
            return
        if not (self._probed or self._timing or whole >= self._thrift.heavy * preprocessing):
            return
        probe, holds_id, used_id = self._probe(), self._holds_id(), module_id.read(self._id_file)
        timing = _Timing(probe.finished.seconds if probe.code else math.inf, whole, holds_id)
        self._bench.cache.put(self._key("timing"), Stored(timing._asdict()))
        # The front end's diagnostics can be had again. The optimiser's, which would come on top, cannot.
        said, heard = (one.stdout + one.stderr for one in (probe.finished, self._compiled))
        if probe.code and said.count(b"\n") == heard.count(b"\n"):
            key = self._code_key(used_id if holds_id else None)
            self._bench.store(key, self._step, self._compiled, self._outputs)
