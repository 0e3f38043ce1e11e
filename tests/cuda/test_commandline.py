from kbuild.cuda import commandline, targets


def parsed(text):
    return commandline.parse(tuple(text.split()))


def test_every_spelling_of_an_option_means_the_same():
    for spelling in ("-Ia -Ib", "-I a,b", "--include-path=a -I=b", "-Xcompiler -Ia -Ib"):
        assert parsed(spelling).include_dirs == ["a", "b"], spelling
    for spelling in ("-rdc=true", "-rdc true", "--relocatable-device-code true", "-dc"):
        assert parsed(spelling).is_relocatable
    assert not parsed("-rdc=true -rdc=false").is_relocatable


def test_macros_come_in_the_preprocessors_order():
    assert parsed("-UA -DA=2,F(x)=x -Xcompiler=-DB").macros == [
        ("B", "B 1"),
        ("A", "A 2"),
        ("F", "F(x) x"),
        ("A", None),
    ]


def test_targets():
    line = parsed("-gencode=arch=compute_80,code=[sm_80,sm_86] -gencode arch=compute_90,code=compute_90")
    assert line.targets == ["sm_80", "sm_86", "sm_90"]
    assert [line.virtual_target(arch) for arch in ("sm_86", "sm_90")] == ["sm_80", None]
    assert line.without(*commandline.TARGET_OPTIONS).words == ()


def test_a_family_target_keeps_its_suffix():
    assert parsed("-gencode arch=compute_100f,code=sm_100").targets == ["sm_100f"]
    assert parsed("-gencode arch=compute_90,code=lto_90").targets == ["sm_90"]


def test_targets_as_people_spell_them():
    assert targets.expand("8.9;9.0a 10.0+PTX,90-real 120a-virtual") == ("sm_89", "sm_90a", "sm_100", "sm_90", "sm_120a")
    assert targets.expand("Hopper") == ("sm_90",)
    assert {"sm_80", "sm_90", "sm_100"} < set(targets.expand("all-major")) < set(targets.expand("all"))
