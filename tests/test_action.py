"""The GitHub Action, linted and run step by step. The actions that it uses are GitHub's part."""

import re
import shutil
import sys
from pathlib import Path

import pytest
import yaml
from binaries import gencodes, kernel, nvcc
from conftest import REPOSITORY

ACTION = yaml.safe_load((REPOSITORY / "action.yml").read_text())
WORKFLOW = re.search(r"^```yaml\n(.*?)^```", (REPOSITORY / "docs/ci.md").read_text(), re.M | re.S)[1]
STEPS = {step["name"]: step for step in ACTION["runs"]["steps"] if "run" in step}


def test_actionlint_accepts_the_workflow_and_the_steps(project, conda_package):
    shutil.copy(REPOSITORY / "action.yml", project.root)
    project.write(".github/workflows/documented.yml", WORKFLOW.replace("OWNER/kbuild@main", "./"))
    # actionlint reads an action's inputs and not its steps, so those go into a workflow with the same inputs.
    inputs = {name: {"type": "string"} for name in ACTION["inputs"]}
    job = {"runs-on": "ubuntu-latest", "steps": ACTION["runs"]["steps"]}
    steps = {"on": {"workflow_call": {"inputs": inputs}}, "jobs": {"steps": job}}
    project.write(".github/workflows/steps.yml", yaml.safe_dump(steps))
    project.commit()
    project.run(command=[conda_package("actionlint") / "bin/actionlint"])
    project.run("--builtin-schema", "vendor.github-actions", "action.yml", command=["check-jsonschema"])


def run_step(name, project, runner, base="", status=0, inputs=()):
    values = {f"inputs.{name}": one["default"] for name, one in ACTION["inputs"].items()}
    values |= {f"inputs.{name}": value for name, value in dict(inputs).items()}
    variables = {key: values.get(value.strip("${ }"), base) for key, value in STEPS[name].get("env", {}).items()}
    variables |= {"RUNNER_TEMP": runner, "GITHUB_ENV": runner / "env", "GITHUB_ACTION_PATH": REPOSITORY}
    variables["GITHUB_STEP_SUMMARY"] = runner / "summary"
    return project.run("-eo", "pipefail", "-c", STEPS[name]["run"], command=["bash"], status=status, **variables)


def test_it_installs_kbuild(project, tmp_path):
    run_step("Install kbuild", project, tmp_path)
    assert "no CUDA kernel" in project.run("audit", ".", command=[tmp_path / "kbuild/bin/kbuild"], status=2).stderr
    assert f"KBUILD_CACHE_DIR={tmp_path}/kbuild-cache" in (tmp_path / "env").read_text()
    shutil.rmtree(tmp_path / "kbuild")


@pytest.fixture
def runner(tmp_path):
    (tmp_path / "kbuild").symlink_to(Path(sys.executable).parent.parent)
    return tmp_path


def test_a_push_renews_the_lock_and_a_pull_request_leaves_it_alone(project, runner, toolkit):
    def checkout(name):
        clone = type(project)(runner / name, project.cache)
        clone.git("clone", "-q", "--depth=1", f"file://{runner}/origin", ".")
        return clone

    project.write("k.cu", "__global__ void k() {}")
    project.manifest({"targets": ["sm_107a"], "min_cuda": "13.5"})
    project.commit()
    project.git("clone", "-q", "--bare", ".", runner / "origin")
    run_step("Renew the lock", main := checkout("main"), runner)
    base = main.git("rev-parse", "HEAD").strip()
    run_step("Renew the lock", again := checkout("again"), runner)
    assert again.git("rev-parse", "HEAD").strip() == base
    again.run("check", "--locked")

    main.write("k.cu", "__global__ void k() { int i = nope; }")
    main.commit()
    main.git("push", "-q")
    request = checkout("request")
    assert "::error" in run_step("Prove the change", request, runner, base, status=1).stdout
    request.write("k.cu", "__global__ void k(int) {}")
    run_step("Prove the change", request, runner, base)
    assert request.git("status", "--short") == " M k.cu\n"

    request.run("verify", "--lock", "--install")
    request.write("kbuild.lock", request.read("kbuild.lock").replace(b'built = "', b'fails = [{ on = "13.5" }], x = "'))
    assert "lock-disagreement" in run_step("Prove the change", request, runner, base, status=1).stdout

    run_step("Renew the lock", checkout("broken"), runner, status=1)
    assert b"nope" in checkout("after").read("kbuild.lock")


def test_an_audit_goes_to_the_summary_and_a_regression_fails(project, runner, toolkit):
    nvcc(project, toolkit, "old/k.o", kernel("k"), *gencodes("sm_80", "sm_90"))
    nvcc(project, toolkit, "new/k.o", kernel("k"), *gencodes("sm_90"))
    run_step("Audit the binaries", project, runner, inputs={"audit": "new/*.o", "audit-options": "--gpu H100"})
    assert "runs natively" in (runner / "summary").read_text()
    run_step("Audit the binaries", project, runner, inputs={"audit": "new", "audit-against": "old/*.o"}, status=1)
    assert "lost&#58; 8.0" in (runner / "summary").read_text()
