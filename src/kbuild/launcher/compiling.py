"""Implements the launcher's slow path, which turns the command into a job and compiles it like any other job."""

from __future__ import annotations

import os
import time
from pathlib import Path

from kbuild.cache import evidence
from kbuild.cache.evidence import Evidence
from kbuild.compiling import scheduler
from kbuild.compiling.caches import Caches
from kbuild.compiling.compilers import Compilers
from kbuild.compiling.job import Binding
from kbuild.compiling.keys import tools
from kbuild.compiling.keys.inputs import Inputs
from kbuild.compiling.options import Options
from kbuild.compiling.results import Product
from kbuild.compiling.why import LastBuilds
from kbuild.launcher import delivery, known_command, paths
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
    binding = next(binding for binding, key in inputs.keys(job).items() if key == product.key)
    settings = variables.relevant_values(call.environment)
    if binding is not Binding.FOLDER:
        del settings["PWD"]
    call_evidence = Evidence(files=request.option_files, variables=settings)
    is_of_this_source = binding is not Binding.NONE and not paths.base_dir(call.environment)
    command = known_command.KnownCommand(
        key=product.key,
        destination=request.destination,
        places=inputs.site(job).places,
        evidence=evidence.merged([inputs.tools(job).evidence, call_evidence]),
        source=job.source,
        real_source=os.path.realpath(job.source) if is_of_this_source else "",
    )
    known_command.remember(call, command, in_any_folder=False)
    if binding is not Binding.FOLDER and not request.respells_an_options_file:
        known_command.remember(call, command, in_any_folder=True)


def _explained(product: Product, caches: Caches) -> Product:
    """Adds what changed since the source was last compiled to a file of this name."""
    last_builds = LastBuilds(caches.store.root)
    assert product.job.call
    reason = last_builds.note(os.path.realpath(product.job.source), os.path.basename(product.job.call.output), product)
    last_builds.save()
    return product._replace(miss=reason)


def deliver(call: Call) -> int:
    """Compiles the command or finds its result in the cache, writes its outputs, and returns its status.

    Raises Bypass.
    """
    request = parse_request(call)
    environment = request.environment
    is_wrapper = programs.identify(call.nvcc, call.cwd, environment).is_wrapper
    toolkit = None if is_wrapper else discover.toolkit_of_nvcc(Path(programs.behind_scripts(call.nvcc)), "kbuild-nvcc")
    if toolkit is None:
        raise Bypass("the compiler is a wrapper, or no nvcc")
    compilers = Compilers(toolkit, environment, picks_host=False)
    inputs = Inputs(compilers)
    options = Options(jobs=1, timeout=_TIMEOUT, warn=debug.log, environment=environment)
    if inputs.tools(request.job).folders is None:
        raise Bypass(inputs.gap(request.job) or "the host compiler does not say where it looks for headers")
    caches = Caches(inputs, options, keep_failures=False)
    products: list[Product] = []
    try:
        scheduler.make([request.job], compilers, inputs, caches, options, products.append)
        (product,) = products
        if not product.ok:
            raise Bypass(product.uncacheable or "a step could not be run")
        status = delivery.deliver(product.output, request.destination, inputs.site(request.job))
        # After a retry, the product's key belongs to other inputs than these.
        if product.description == inputs.describe(request.job):
            _remember(call, request, inputs, product)
        product = _explained(product, caches)
        caches.count(product._replace(seconds_saved=product.seconds_saved - time.process_time()))
        return status
    finally:
        caches.close()
