"""Builds small binaries with the real nvcc, for `audit`."""

import re


def gencodes(*codes):
    return [f"-gencode=arch={re.sub('sm_|lto_', 'compute_', code)},code={code}" for code in codes]


def kernel(name):
    return f"__global__ void {name}(int* p) {{ *p = 7; }}\n"


def nvcc(project, toolkit, out, text, *flags):
    """The suffix of `out` says what is built."""
    source = project.write(f"{re.sub(r'[^a-z0-9]', '_', out)}.cu", text)
    (project.root / out).parent.mkdir(parents=True, exist_ok=True)
    suffix = out.rpartition(".")[2]
    stage = {"o": ["-c"], "a": ["-lib"], "so": ["-shared"]}.get(suffix, [f"-{suffix}"])
    libraries = [f"-L{folder}" for folder in toolkit.library_dirs]
    project.run(*stage, "-Xcompiler=-fPIC", *libraries, *flags, source, "-o", out, command=[toolkit.nvcc])
    return project.read(out)


def verdicts(project, *arguments, status=0):
    return {one["compute_capability"]: one for one in project.json("audit", *arguments, status=status)["gpus"]}


def statuses(project, *arguments):
    """Of the GPUs that run any of it."""
    return {gpu: one["status"] for gpu, one in verdicts(project, *arguments).items() if one["status"] != "none"}
