def test_doctor_says_what_to_do(project):
    out = project.run("doctor", PATH="").stdout
    assert "install g++" in out
    assert str(project.cache) in out
