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


@pytest.mark.parametrize("page", [page for page in PAGES if blocks(page, "console")])
def test_commands(page, examples, toolkit, release):
    if "toolchain install" in PAGES[page]:
        release("12.8", nvcc=True)
    for block in blocks(page, "console"):
        for command, shown in re.findall(r"^\$ (.*)\n((?:(?!\$ ).*\n)*)", block, re.M):
            out = examples.run("-c", command, command=["bash"], status=int(command.endswith("# exit 1"))).stdout
            assert out == shown or not shown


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
    examples.write("pyproject.toml", blocks("checking.md", "toml")[0])
    assert examples.codes("kbuild.toml", "docs/demo", status=0) == []


def test_the_github_recipe(examples, toolkit, release):
    """Its shell steps run for one cell; the actions and the install from a URL are GitHub's part and another test's."""
    release("12.9", nvcc=True)
    (recipe,) = blocks("ci.md", "yaml")
    examples.write("recipe.yml", recipe)
    examples.run("--builtin-schema", "vendor.github-workflows", "recipe.yml", command=["check-jsonschema"])
    examples.write("pyproject.toml", '[tool.kbuild]\npaths = ["manifests/build.test.json"]')
    steps = [
        step["run"]
        for job in yaml.safe_load(recipe)["jobs"].values()
        for step in job["steps"]
        if "kbuild " in step.get("run", "")
    ]
    for step in steps:
        command = step.replace("${{ matrix.arch }}", "sm_103a").replace("${{ matrix.cuda }}", "12.9")
        examples.run("-ec", command, command=["bash"], GITHUB_OUTPUT="outputs")
    assert {"arch": "sm_103a", "cuda": "12.9"} in json.loads(examples.read("outputs").partition(b"=")[2])["include"]


def test_the_rules_page_says_what_the_catalog_does():
    for code, rule in RULES.items():
        assert f"| `{code}` | {rule.severity} | {rule.summary} {rule.details} |" in PAGES["rules.md"]


def test_links_lead_somewhere():
    for page, text in PAGES.items():
        for link in re.findall(r"\]\(([^)#:]+)[)#]", text):
            assert (REPOSITORY / ("" if page == "README.md" else "docs") / link).exists(), (page, link)
