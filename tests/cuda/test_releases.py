import pickle

from hypothesis import given, settings
from hypothesis import strategies as st

from kbuild.cuda import releases

KNOWN = st.sampled_from(releases.known())


@settings(derandomize=True, max_examples=200)
@given(st.sets(KNOWN), st.sets(KNOWN), KNOWN)
def test_a_release_set_behaves_as_a_set(one, other, release):
    ours, theirs = releases.set_of(one), releases.set_of(other)
    assert [list(ours & theirs), list(ours | theirs), list(ours - theirs)] == [
        sorted(one & other),
        sorted(one | other),
        sorted(one - other),
    ]
    assert (release in ours, len(ours), bool(ours)) == (release in one, len(one), bool(one))
    assert set(ours.before(release)) == {r for r in one if r < release}
    assert set(ours.since(release)) == {r for r in one if r >= release}
    assert set(ours.after(release)) == {r for r in one if r > release}
    assert releases.decode(releases.encode(ours)) is pickle.loads(pickle.dumps(ours)) is ours


def test_spellings_know_that_there_is_no_12_7():
    found = releases.decode("11.8,12.6-12.8,13.4-")
    assert str(found) == "11.8, 12.6 to 12.8, 13.4 and newer"
    assert releases.named("99.0") in found
