"""Builds small binaries with the real nvcc, for the tests of `audit`."""

import re


def gencodes(*codes):
    """Returns a `-gencode` flag for each code, such as "sm_90", "compute_80" or "lto_90"."""
    return [f"-gencode=arch={re.sub('sm_|lto_', 'compute_', code)},code={code}" for code in codes]


def kernel(name):
    return f"__global__ void {name}(int* p) {{ *p = 7; }}\n"


def nvcc(project, toolkit, out, text, *flags):
    """Compiles the text to the file `out`, and returns that file's content. Its suffix says what is built."""
    source = project.write(f"{re.sub(r'[^a-z0-9]', '_', out)}.cu", text)
    (project.root / out).parent.mkdir(parents=True, exist_ok=True)
    suffix = out.rpartition(".")[2]
    stage = {"o": ["-c"], "a": ["-lib"], "so": ["-shared"]}.get(suffix, [f"-{suffix}"])
    libraries = [f"-L{folder}" for folder in toolkit.library_dirs]
    project.run(*stage, "-Xcompiler=-fPIC", *libraries, *flags, source, "-o", out, command=[toolkit.nvcc])
    return project.read(out)


def verdicts(project, *arguments, status=0):
    """Runs `audit`, and returns its verdict for each compute capability."""
    report = project.json("audit", *arguments, status=status)
    return {verdict["compute_capability"]: verdict for verdict in report["gpus"]}


def statuses(project, *arguments):
    """Runs `audit`, and returns the status of each GPU that can run at least part of the binary."""
    verdict_by_gpu = verdicts(project, *arguments)
    return {gpu: verdict["status"] for gpu, verdict in verdict_by_gpu.items() if verdict["status"] != "none"}
