from kbuild.system.checksummed import Notes


def test_a_note_is_a_miss_in_another_context_or_after_any_damage(tmp_path):
    notes = Notes(tmp_path, "check")
    notes.remember("subject", {"a": [1]}, "now")
    assert [notes.recall("subject", "now"), notes.recall("subject", "later"), notes.recall("other", "now")] == [
        {"a": [1]},
        None,
        None,
    ]
    (path,) = (tmp_path / "check").iterdir()
    sound = path.read_bytes()
    for position in range(len(sound)):
        path.write_bytes(sound[:position] + bytes([sound[position] ^ 1]) + sound[position + 1 :])
        assert notes.recall("subject", "now") is None
