"""Runs what the docs show."""

import json
import os
import re
import shutil
import sys

import pytest
import yaml
from conftest import REPOSITORY, has_hopper

from kbuild.checking.rules.catalog import RULES

pytestmark = pytest.mark.whole_prelude
PAGES = {path.name: path.read_text() for path in (REPOSITORY / "README.md", *sorted(REPOSITORY.glob("docs/*.md")))}


def blocks(page, language):
    return re.findall(rf"^```{language}\n(.*?)^```", PAGES[page], re.M | re.S)


def pattern_of(shown):
    """Returns a regular expression for the output that a page shows. A line of `...` stands for any lines."""
    return "".join(r"(?:.*\n)*" if line == "...\n" else re.escape(line) for line in shown.splitlines(keepends=True))


def run_commands(page, project):
    for block in blocks(page, "console"):
        for command, shown in re.findall(r"^\$ (.*)\n((?:(?!\$ ).*\n)*)", block, re.M):
            out = project.run("-c", command, command=["bash"], status=int(command.endswith("# exit 1"))).stdout
            assert not shown or re.fullmatch(pattern_of(shown), out), f"{command} printed:\n{out}"


@pytest.mark.parametrize("page", [page for page in PAGES if blocks(page, "console") and page != "walkthrough.md"])
def test_commands(page, examples, toolkit, release):
    if "toolchain install" in PAGES[page]:
        release("12.8", nvcc=True)
    run_commands(page, examples)


def test_the_first_command_of_the_readme_needs_only_python(examples):
    first, second = blocks("README.md", "sh")[0].splitlines()
    assert set(second.rsplit(" && ", 1)) <= set((REPOSITORY / ".ci/run").read_text().splitlines())
    shutil.copytree(REPOSITORY / "src", examples.root / "src")
    for name in ("pyproject.toml", "README.md", "LICENSE"):
        shutil.copy(REPOSITORY / name, examples.root)
    (only_python := examples.root / "bin").mkdir()
    (only_python / "python3").symlink_to(sys._base_executable)
    assert "using nvrtc" in examples.run("-c", first, command=["/bin/sh"], PATH=only_python).stderr
    assert {path.stem.rpartition("_")[2] for path in examples.root.glob("out/*.cubin")} == {
        "90a",
        "100a",
        "103a",
        "107a",
    }
    shutil.rmtree(examples.root / ".venv")


@pytest.fixture
def made_with_make(project, toolkit, release):
    if not shutil.which("make"):
        pytest.skip("it needs make")
    release("12.8", nvcc=True)
    shutil.copytree(REPOSITORY / "docs/project", project.root, dirs_exist_ok=True)


@pytest.mark.usefixtures("made_with_make")
def test_the_four_commands_of_the_readmes_first_screen(project, toolkit):
    project.run("init", "--", "make")
    path = f"{toolkit.nvcc.parent}:{os.environ['PATH']}"
    commands = re.findall(r"^\| \[[\w ]+\]\(\S+\) \| `([^`]+)` \| ", PAGES["README.md"].partition("\n## ")[0], re.M)
    checked, _, built, audited = (
        project.run("-c", command, command=["bash"], PATH=path).stdout for command in commands
    )
    assert "no findings" in checked
    assert [len(entry["proved"]) for entry in project.json("check")["entries"]] == [8] * 4
    assert "kbuild-nvcc nvcc" in built
    assert "B200" in audited


def test_the_table_of_variables_has_each_of_our_own():
    sources = "".join(path.read_text() for path in REPOSITORY.glob("src/kbuild/**/*.py"))
    assert set(re.findall(r'"(KBUILD_\w+)"', sources)) == set(
        re.findall(r"^\| `(KBUILD_\w+)`", PAGES["environment.md"], re.M)
    )


@pytest.mark.parametrize("index", [0, 1, 2])
def test_python(index, examples, toolkit):
    if index and not has_hopper():
        pytest.skip("no GPU")
    examples.run("-c", blocks("python.md", "python")[index], command=[sys.executable])


def test_the_manifest_and_the_configuration(examples):
    examples.write("kbuild.toml", blocks("manifests.md", "toml")[0])
    examples.write("pyproject.toml", blocks("checking.md", "toml")[0] + blocks("manifests.md", "toml")[1])
    assert examples.codes("kbuild.toml", "docs/demo", status=0) == []


def failing_job(project):
    """Runs the workflow's shell steps. Its actions are GitHub's part, and the install from a URL another test's."""
    check, verify = (
        "\n".join(step["run"] for step in job["steps"] if step.get("run", "").startswith(("kbuild ", "echo ")))
        for job in yaml.safe_load(blocks("ci.md", "yaml")[1])["jobs"].values()
    )
    project.write("outputs", "")
    if project.run("-ec", check, command=["bash"], GITHUB_OUTPUT="outputs", status=None).returncode:
        return "check"
    cells = json.loads(project.read("outputs").partition(b"=")[2])["include"]
    assert cells
    for cell in cells:
        command = verify.replace("${{ matrix.arch }}", cell["arch"]).replace("${{ matrix.cuda }}", cell["cuda"])
        if status := project.run("-ec", command, command=["bash"], status=None).returncode:
            return f"{cell['cuda']} with {status}"
    return None


@pytest.mark.usefixtures("made_with_make")
def test_the_walkthrough_ends_in_a_green_workflow(project):
    project.git("init", "-q")
    project.git("config", "user.name", "kbuild tests")
    project.git("config", "user.email", "tests@example.invalid")
    run_commands("walkthrough.md", project)
    assert re.findall(r"\]\((ci\.md\S*)\)", PAGES["walkthrough.md"]) == ["ci.md#github-actions"]
    # With no gap left to propose cells for, the matrix must still not be empty.
    project.write("pyproject.toml", '[tool.kbuild.matrix]\n"12.8" = ["10.0a", "12.0a"]\n"12.9" = ["10.0a", "12.0a"]')
    assert failing_job(project) is None


def test_the_workflow_is_valid_and_checks_out_submodules(project):
    project.write("recipe.yml", recipe := blocks("ci.md", "yaml")[1])
    project.run("--builtin-schema", "vendor.github-workflows", "recipe.yml", command=["check-jsonschema"])
    assert [job["steps"][0]["with"] for job in yaml.safe_load(recipe)["jobs"].values()] == [
        {"submodules": "recursive"}
    ] * 2


@pytest.mark.parametrize(
    ("text", "job"),
    [
        ("#include <vector>\n__global__ void k() {}", None),
        ("__global__ void k() { no such syntax }", "12.1 with 1"),
        ("__global__ void k(int renamed) {}", "12.1 with 1"),
        (
            "__global__ void k() {}\nint rate(cudaDeviceProp* p) { return [&](auto* q) { return q->clockRate; }(p); }",
            "13.5 with 1",
        ),
    ],
    ids=["nothing", "a syntax error", "a link error", "a break on the newest release"],
)
def test_the_workflow_finds_what_a_forged_lock_hides(text, job, project, toolkit, release):
    """The project is straight from `init`, so its floor is 11.8, which has no nvcc."""
    release("12.1", nvcc=True)
    project.write("k.cu", text)
    project.write("main.cu", "__global__ void k();\nint main() { k<<<1, 1>>>(); }")
    project.run("init", "--", "nvcc", "-arch=sm_80", "k.cu", "main.cu")
    project.run("verify", "--lock", "--cuda=12.1", "--cuda=13.5", status=int(bool(job)))
    if job:
        assert failing_job(project) == "check"
    claim = rb'\1, built = "12.1,13.5"'
    lines = re.sub(rb'(inputs = "\w+").*?(?=, needs| }$)', claim, project.read("kbuild.lock"), flags=re.M)
    project.write("kbuild.lock", lines)
    assert failing_job(project) == job


def test_the_rules_page_says_what_the_catalog_does():
    for code, rule in RULES.items():
        assert f"| `{code}` | {rule.severity} | {rule.summary} {rule.details} |" in PAGES["rules.md"]


def anchors_of(page):
    """Returns the anchors that GitHub gives a page's headings."""
    headings = re.findall(r"^#+ (.*)", page.read_text(), re.M)
    return {re.sub(r"[^\w -]", "", heading.lower()).replace(" ", "-") for heading in headings}


def test_links_lead_somewhere():
    for page in (*REPOSITORY.glob("*.md"), *REPOSITORY.glob("docs/*.md"), REPOSITORY / "benchmarks/README.md"):
        for link, anchor in re.findall(r"\]\(([^)#:]*)(?:#([^)]+))?\)", page.read_text()):
            target = page.parent / link if link else page
            assert target.exists(), (page.name, link)
            assert not anchor or anchor in anchors_of(target), (page.name, link, anchor)
