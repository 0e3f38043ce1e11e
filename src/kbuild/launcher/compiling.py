"""The launcher's slow way: the command becomes a job, and goes the way of any other."""

from __future__ import annotations

from pathlib import Path

from kbuild.cache import evidence
from kbuild.cache.evidence import Evidence
from kbuild.compiling import scheduler
from kbuild.compiling.caches import Caches
from kbuild.compiling.compilers import Compilers
from kbuild.compiling.keys import tools
from kbuild.compiling.keys.inputs import Inputs
from kbuild.compiling.options import Options
from kbuild.compiling.results import Product
from kbuild.launcher import delivery, known_command, request
from kbuild.launcher.call import Bypass, Call
from kbuild.launcher.request import Request
from kbuild.nvcc.toolkits import discover, programs, variables
from kbuild.system import debug

# A build's own nvcc has no time limit.
_TIMEOUT = 1e6


def _remember(call: Call, asked: Request, inputs: Inputs, product: Product) -> None:
    """Notes what the key rests on, besides the files that the result's own evidence has."""
    job = asked.job
    if not product.key or product.uncacheable or tools.asks_for_the_gpu(job, call.environment):
        return
    of_the_call = Evidence(files=asked.option_files, variables=variables.relevant(call.environment))
    found = evidence.merged([inputs.tools(job).evidence, of_the_call])
    known_command.remember(call, known_command.KnownCommand(product.key, asked.outputs, inputs.site(job), found))


def deliver(call: Call) -> None:
    """Raises Bypass."""
    asked = request.of(call)
    is_wrapper = programs.identify(call.nvcc, call.cwd, call.environment).is_wrapper
    if is_wrapper or not (toolkit := discover.of_nvcc(Path(call.nvcc), "kbuild-nvcc")):
        raise Bypass("the compiler is a wrapper, or no nvcc")
    compilers = Compilers(toolkit, call.environment, picks_host=False)
    inputs, options = Inputs(compilers), Options(jobs=1, timeout=_TIMEOUT, warn=debug.log, environment=call.environment)
    if inputs.tools(asked.job).folders is None:
        raise Bypass(inputs.gap(asked.job) or "the host compiler does not say where it looks for headers")
    caches, products = Caches(inputs, options, keep_failures=False), list[Product]()
    try:
        scheduler.make([asked.job], compilers, inputs, caches, options, products.append)
        (product,) = products
        if not product.ok:
            raise Bypass(product.uncacheable or "a step could not be run")
        delivery.deliver(product.output, asked.outputs)
        caches.count(product)
        # After a retry, the key is of other inputs than these.
        if product.description == inputs.describe(asked.job):
            _remember(call, asked, inputs, product)
    finally:
        caches.close()
