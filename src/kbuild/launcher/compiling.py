"""Implements the launcher's slow path, which turns the command into a job and compiles it like any other job."""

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
from kbuild.launcher import delivery, known_command
from kbuild.launcher.call import Bypass, Call
from kbuild.launcher.request import Request, parse_request
from kbuild.nvcc.toolkits import discover, programs, variables
from kbuild.system import debug

# A build's own nvcc has no time limit.
_TIMEOUT = 1e6


def _remember(call: Call, request: Request, inputs: Inputs, product: Product) -> None:
    """Stores the command's key for the fast path, with the evidence that the result's own evidence lacks."""
    job = request.job
    if not product.key or product.uncacheable or tools.asks_for_the_gpu(job, call.environment):
        return
    call_evidence = Evidence(files=request.option_files, variables=variables.relevant_values(call.environment))
    key_evidence = evidence.merged([inputs.tools(job).evidence, call_evidence])
    command = known_command.KnownCommand(product.key, request.outputs, inputs.site(job), key_evidence)
    known_command.remember(call, command)


def deliver(call: Call) -> None:
    """Compiles the command or finds its result in the cache, and writes its outputs. Raises Bypass."""
    request = parse_request(call)
    is_wrapper = programs.identify(call.nvcc, call.cwd, call.environment).is_wrapper
    toolkit = None if is_wrapper else discover.toolkit_of_nvcc(Path(call.nvcc), "kbuild-nvcc")
    if toolkit is None:
        raise Bypass("the compiler is a wrapper, or no nvcc")
    compilers = Compilers(toolkit, call.environment, picks_host=False)
    inputs = Inputs(compilers)
    options = Options(jobs=1, timeout=_TIMEOUT, warn=debug.log, environment=call.environment)
    if inputs.tools(request.job).folders is None:
        raise Bypass(inputs.gap(request.job) or "the host compiler does not say where it looks for headers")
    caches = Caches(inputs, options, keep_failures=False)
    products: list[Product] = []
    try:
        scheduler.make([request.job], compilers, inputs, caches, options, products.append)
        (product,) = products
        if not product.ok:
            raise Bypass(product.uncacheable or "a step could not be run")
        delivery.deliver(product.output, request.outputs)
        caches.count(product)
        # After a retry, the product's key belongs to other inputs than these.
        if product.description == inputs.describe(request.job):
            _remember(call, request, inputs, product)
    finally:
        caches.close()
