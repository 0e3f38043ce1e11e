import itertools
import random

from kbuild.checking.analysis.reach.outline import Outline
from kbuild.checking.analysis.segment import Segment


def test_braces_match_alike_however_the_text_is_cut():
    dice = random.Random(0)
    for _ in range(200):
        text = "".join(dice.choices("{{}} ", k=30))
        cuts = [0, *sorted(dice.choices(range(30), k=4)), 30]
        whole, cut = (
            Outline([Segment(text)]).braces,
            Outline([Segment(text[a:b]) for a, b in itertools.pairwise(cuts)]).braces,
        )
        for position, character in enumerate(text):
            assert cut.open_at(position) == whole.open_at(position), (text, cuts)
            assert character != "{" or cut.closer(position) == whole.closer(position)
