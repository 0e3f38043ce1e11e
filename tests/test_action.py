"""The GitHub Action, linted and run step by step. The actions that it uses are GitHub's part."""

import os
import re
import shutil
import sys
import tempfile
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


def evaluate(expression, context):
    """Evaluates as much of GitHub's expression language as the action uses."""
    python = re.sub(r"\b(?:github|inputs|steps)\.[\w.-]+", lambda name: repr(context.get(name[0], "")), expression)
    python = re.sub("!(?!=)", " not ", python.strip("${ }").replace("&&", " and ").replace("||", " or "))
    return eval(python.strip(), {"always": lambda: True, "cancelled": lambda: False, "startsWith": str.startswith})


def run_step(name, project, runner, status=0, context=()):
    context = {f"inputs.{name}": one["default"] for name, one in ACTION["inputs"].items()} | dict(context)
    if not evaluate(STEPS[name].get("if", "True"), context):
        return None
    variables = {
        key: evaluate(value, context) if value.startswith("$") else value
        for key, value in STEPS[name].get("env", {}).items()
    }
    variables |= {"RUNNER_TEMP": runner, "GITHUB_ENV": runner / "env", "GITHUB_ACTION_PATH": REPOSITORY}
    variables |= {"GITHUB_STEP_SUMMARY": runner / "summary", "GIT_CONFIG_GLOBAL": runner / "gitconfig"}
    variables |= {"PATH": f"{runner}/bin:{os.environ['PATH']}", **context.get("env", {})}
    return project.run("-eo", "pipefail", "-c", STEPS[name]["run"], command=["bash"], status=status, **variables)


def run_action(project, runner, event, **context):
    """Returns the name and the output of the first step that fails, or None."""
    context = {"github.event_name": event, **context}
    for name in list(STEPS):
        done = None if name == "Install kbuild" else run_step(name, project, runner, None, context)
        if done and done.returncode:
            return name, done.stdout + done.stderr
    return None


def test_it_installs_kbuild(project, tmp_path):
    run_step("Install kbuild", project, tmp_path)
    assert "no CUDA kernel" in project.run("audit", ".", command=[tmp_path / "kbuild/bin/kbuild"], status=2).stderr
    assert f"KBUILD_CACHE_DIR={tmp_path}/kbuild-cache" in (tmp_path / "env").read_text()
    shutil.rmtree(tmp_path / "kbuild")


@pytest.fixture
def runner(tmp_path):
    (tmp_path / "kbuild").symlink_to(Path(sys.executable).parent.parent)
    return tmp_path


GOOD, BROKEN = "__global__ void k() {}", "__global__ void k() { int i = nope; }"


@pytest.fixture
def checkout(project, runner, toolkit):
    """Makes a server with two manifests, and returns a function that clones it as actions/checkout does."""
    for name in "ab":
        project.write(f"{name}/k.cu", GOOD)
        entry = 'name = "k"\nsources = ["k.cu"]\ntargets = ["sm_107a"]\nmin_cuda = "13.5"'
        project.write(f"{name}/kbuild.toml", f'schema = "kbuild/1"\n[[kernels]]\n{entry}\n')
    project.commit()
    project.git("clone", "-q", "--bare", ".", runner / "origin")

    def clone(ref="main"):
        made = type(project)(Path(tempfile.mkdtemp(dir=runner)) / "clone", project.cache)
        made.git("clone", "-q", "--depth=1", f"--branch={ref}", f"file://{runner}/origin", ".")
        return made

    return clone


def push(checkout, name, text):
    (clone := checkout()).write(name, text)
    clone.commit()
    clone.git("push", "-q")


def pull_request(checkout, runner, name, text, **context):
    """Runs the action on a merge commit, with a base that is out of date."""
    (clone := checkout()).git("fetch", "-q", "--unshallow")
    clone.git("checkout", "-qb", "topic")
    clone.write(name, text)
    clone.commit()
    clone.git("checkout", "-qb", "merge", "main")
    clone.git("merge", "--no-ff", "--no-edit", "topic")
    clone.git("push", "-qf", "origin", "merge")
    context["github.event.pull_request.head.sha"] = clone.git("rev-parse", "topic").strip()
    context["github.event.pull_request.base.sha"] = clone.git("rev-list", "--max-parents=0", "HEAD").strip()
    return run_action(checkout("merge"), runner, "pull_request", **context)


def test_a_push_renews_the_lock_even_if_the_branch_has_moved_on(checkout, runner):
    early = checkout()
    push(checkout, "NOTES", "later")
    assert run_action(early, runner, "push") is None
    assert early.git("rev-list", "--count", "HEAD").strip() == "1"
    (after := checkout()).run("check", "--locked")
    assert run_action(after, runner, "push") is None
    assert (after.read("NOTES"), after.git("rev-parse", "HEAD")) == (b"later", checkout().git("rev-parse", "HEAD"))


def test_a_pull_request_answers_for_its_own_faults_alone(checkout, runner):
    push(checkout, "a/k.cu", BROKEN)
    assert run_action(checkout(), runner, "push")[0] == "Renew the lock"
    assert b"nope" in checkout().read("a/kbuild.lock")
    assert pull_request(checkout, runner, "NOTES", "") is None
    assert pull_request(checkout, runner, "b/k.cu", BROKEN, **{"inputs.paths": "a\nb\n"})[0] == "Prove the change"
    lock = checkout().read("b/kbuild.lock")
    forged = lock.replace(b'built = "', b'fails = [{ on = "13.5" }], x = "')
    assert "lock-disagreement" in pull_request(checkout, runner, "b/kbuild.lock", forged)[1]
    assert pull_request(checkout, runner, "b/kbuild.lock", lock.replace(b"built", b"x = 1, built")) is None


def test_check_finds_what_no_compiler_at_hand_would(checkout, runner):
    manifest = checkout().read("b/kbuild.toml").replace(b'"13.5"', b'"13.5"\nmax_cuda = "13.50.x"')
    assert pull_request(checkout, runner, "b/kbuild.toml", manifest)[0] == "Check every entry"


def test_a_protected_branch_gets_a_pull_request_or_the_job_fails(checkout, runner):
    (hook := runner / "origin/hooks/update").write_text('#!/bin/sh\n[ "$1" != refs/heads/main ]\n')
    (gh := runner / "bin/gh").parent.mkdir()
    gh.write_text("#!/bin/sh\nexit 1\n")
    for script in (hook, gh):
        script.chmod(0o755)
    assert "was not delivered" in run_action(checkout(), runner, "push")[1]
    gh.write_text(f'#!/bin/sh\necho "$@" >> {runner}/asked\n')
    assert run_action(checkout(), runner, "push") is None
    assert "pr create --base main --head kbuild-lock/main" in (runner / "asked").read_text()
    checkout("kbuild-lock/main").run("check", "--locked")


def test_a_checkout_that_belongs_to_another_user_is_trusted(checkout, runner):
    assert run_action(checkout(), runner, "schedule", env={"GIT_TEST_ASSUME_DIFFERENT_OWNER": "1"}) is None
    assert "safe" in (runner / "gitconfig").read_text()


def test_a_tag_is_proved_and_left_as_it_is(checkout, runner):
    assert run_action(tagged := checkout(), runner, "push", **{"github.ref": "refs/tags/v1"}) is None
    assert tagged.git("status", "--short") == ""


@pytest.mark.parametrize(
    ("event", "context"),
    [
        ("pull_request_target", {}),
        ("push", {"inputs.verify": "false"}),
        ("push", {"inputs.verify": "yes"}),
        ("pull_request", {"github.event.pull_request.head.sha": "1" * 40}),
    ],
)
def test_a_run_that_would_prove_nothing_fails(event, context, checkout, runner):
    assert "::error::" in run_action(checkout(), runner, event, **context)[1]


def test_the_job_for_pull_requests_can_write_nothing():
    (job,) = (job for job in yaml.safe_load(WORKFLOW)["jobs"].values() if "pull_request" in job["if"])
    assert job["permissions"] == {"contents": "read"}


def test_an_audit_goes_to_the_summary_and_a_regression_fails(project, runner, toolkit):
    nvcc(project, toolkit, "old/k.o", kernel("k"), *gencodes("sm_80", "sm_90"))
    nvcc(project, toolkit, "new/k.o", kernel("k"), *gencodes("sm_90"))
    run_step(
        "Audit the binaries",
        project,
        runner,
        context={"inputs.audit": "new/*.o", "inputs.audit-options": "\n--gpu H100"},
    )
    assert "runs natively" in (runner / "summary").read_text()
    run_step(
        "Audit the binaries",
        project,
        runner,
        context={"inputs.audit": "new", "inputs.audit-against": "old/*.o"},
        status=1,
    )
    assert "lost&#58; 8.0" in (runner / "summary").read_text()
