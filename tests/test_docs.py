"""Runs what the docs show."""

import json
import re
import shutil
import sys

import pytest
import yaml
from conftest import REPOSITORY, has_hopper

from kbuild.rules.catalog import RULES

PAGES = {path.name: path.read_text() for path in (REPOSITORY / "README.md", *sorted(REPOSITORY.glob("docs/*.md")))}


def blocks(page, language):
    return re.findall(rf"^```{language}\n(.*?)^```", PAGES[page], re.M | re.S)


def run_commands(page, project):
    for block in blocks(page, "console"):
        for command, shown in re.findall(r"^\$ (.*)\n((?:(?!\$ ).*\n)*)", block, re.M):
            out = project.run("-c", command, command=["bash"], status=int(command.endswith("# exit 1"))).stdout
            assert out == shown or not shown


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


@pytest.mark.parametrize("index", [0, 1, 2])
def test_python(index, examples, toolkit):
    if index and not has_hopper():
        pytest.skip("no GPU")
    examples.run("-c", blocks("python.md", "python")[index], command=[sys.executable])


def test_the_manifest_and_the_configuration(examples):
    examples.write("kbuild.toml", blocks("manifests.md", "toml")[0])
    examples.write("pyproject.toml", blocks("checking.md", "toml")[0] + blocks("manifests.md", "toml")[1])
    assert examples.codes("kbuild.toml", "docs/demo", status=0) == []


def test_the_walkthrough_ends_in_a_green_workflow(project, toolkit, release):
    """The workflow's shell steps run here; its actions are GitHub's part, and the install from a URL another test's."""
    if not shutil.which("make"):
        pytest.skip("it needs make")
    release("12.8", nvcc=True)
    shutil.copytree(REPOSITORY / "docs/project", project.root, dirs_exist_ok=True)
    project.git("init", "-q")
    run_commands("walkthrough.md", project)

    (recipe,) = blocks("ci.md", "yaml")
    project.write("recipe.yml", recipe)
    project.run("--builtin-schema", "vendor.github-workflows", "recipe.yml", command=["check-jsonschema"])
    check, verify = (
        "\n".join(step["run"] for step in job["steps"] if step.get("run", "").startswith(("kbuild ", "echo ")))
        for job in yaml.safe_load(recipe)["jobs"].values()
    )

    def run_cell(cell, status):
        command = verify.replace("${{ matrix.arch }}", cell["arch"]).replace("${{ matrix.cuda }}", cell["cuda"])
        project.run("-ec", command, command=["bash"], status=status)

    # With no gap left to propose cells for, the matrix must still not be empty.
    project.write("pyproject.toml", '[tool.kbuild.matrix]\n"12.8" = ["10.0a", "12.0a"]\n"12.9" = ["10.0a", "12.0a"]')
    project.run("-ec", check, command=["bash"], GITHUB_OUTPUT="outputs")
    cells = json.loads(project.read("outputs").partition(b"=")[2])["include"]
    assert len(cells) == 4
    for cell in cells:
        run_cell(cell, 0)

    forged = re.sub(rb", fails = .*\]", b"", project.read("kbuild.lock")).replace(b'"12.9,13', b'"12.8-12.9,13')
    project.write("kbuild.lock", forged)
    project.write("kbuild.toml", project.read("kbuild.toml").replace(b"12.9", b"12.8"))
    project.run("-ec", check, command=["bash"], GITHUB_OUTPUT="outputs")
    run_cell({"arch": "sm_100a", "cuda": "12.8"}, 1)


def test_the_rules_page_says_what_the_catalog_does():
    for code, rule in RULES.items():
        assert f"| `{code}` | {rule.severity} | {rule.summary} {rule.details} |" in PAGES["rules.md"]


def test_links_lead_somewhere():
    for page, text in PAGES.items():
        for link in re.findall(r"\]\(([^)#:]+)[)#]", text):
            assert (REPOSITORY / ("" if page == "README.md" else "docs") / link).exists(), (page, link)
