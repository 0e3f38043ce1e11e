import os

from samples import PLAIN


def listed(project, **environment):
    return {
        (toolkit["cuda"], toolkit["origin"]) for toolkit in project.json("toolchain", "list", **environment)["toolkits"]
    }


def test_every_toolkit_on_the_path_and_in_condas_environments_is_found(project, release, tmp_path):
    first, second, third = (release(name, nvcc=True).root for name in ("12.4", "12.8", "12.9"))
    (tmp_path / "envs").mkdir()
    (tmp_path / "envs/cuda").symlink_to(third)
    environment = {
        "PATH": os.pathsep.join([f"{first}/bin", f"{second}/bin", os.environ["PATH"]]),
        "MAMBA_ROOT_PREFIX": tmp_path,
        "KBUILD_TOOLCHAIN_DIR": tmp_path / "none",
    }
    named = listed(project, **environment)
    assert named >= {("12.4", "PATH"), ("12.8", "PATH")}
    assert ("12.9", "conda") in listed(project, KBUILD_NO_SYSTEM_TOOLKITS="", **environment) - named


def test_the_wheels_of_the_active_environment_are_found_from_another(project, release, tmp_path):
    site = tmp_path / "active/lib/python3.12/site-packages"
    site.mkdir(parents=True)
    (site / "nvidia").symlink_to(release("13.0").root.parent)
    assert ("13.0", "pip") in listed(project, VIRTUAL_ENV=tmp_path / "active", KBUILD_TOOLCHAIN_DIR=tmp_path / "none")


def test_an_nvcc_that_ignores_the_variable_is_given_the_host_compiler(project, release):
    release("12.4", nvcc=True)
    project.write("k.cu", PLAIN.replace("1", "FROM_THE_HOST"))
    project.manifest({"targets": ["sm_90"], "min_cuda": "12.4"})
    host = project.script("bin/g++", 'exec g++ -DFROM_THE_HOST=1 "$@"')
    assert project.build("--cuda=12.4", NVCC_CCBIN=host)[0] == "compiled"


def test_headers_of_another_release_are_named_and_recorded(project, release, toolkit):
    mixed = project.root / "cuda"
    project.run("-rs", f"{toolkit.root}/.", mixed, command=["cp"])
    for path in (mixed / "bin/nvcc", mixed / "include/cuda_runtime_api.h"):
        content, mode = path.read_bytes(), path.stat().st_mode
        path.unlink()
        path.write_bytes(content.replace(b"%d" % toolkit.cudart_version, b"13000") if path.suffix else content)
        path.chmod(mode)
    project.write("k.cu", PLAIN)
    project.manifest(flags=["-DCCCL_DISABLE_CTK_COMPATIBILITY_CHECK"])
    assert "its headers are of 13.0" in project.run("compile", "--emit=so", "--nvcc=cuda/bin/nvcc").stderr
    assert b'"cudart_version": 13000' in project.read("aot/build_info.json")
