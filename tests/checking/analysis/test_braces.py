import itertools
import random

from kbuild.checking.analysis.reach.outline import Outline
from kbuild.checking.analysis.segment import Segment


def test_braces_match_alike_however_the_text_is_cut():
    rng = random.Random(0)
    for _ in range(200):
        text = "".join(rng.choices("{{}} ", k=30))
        cuts = [0, *sorted(rng.choices(range(30), k=4)), 30]
        uncut = Outline([Segment(text)]).braces
        joined = Outline([Segment(text[start:end]) for start, end in itertools.pairwise(cuts)]).braces
        for position, character in enumerate(text):
            assert joined.open_at(position) == uncut.open_at(position), (text, cuts)
            if character == "{":
                assert joined.closer(position) == uncut.closer(position)
