"""A call that a release accepted still means the same."""

import json
from pathlib import Path

import pytest
from surface import surface

RELEASES = sorted(Path(__file__).parent.glob("stored/v*/signatures.json"))


def still_accepts(now, before):
    """Parameters may be added with a default, but not ahead of a positional one. A required one may gain a default."""
    if before is None:
        return True
    now = [bare if (bare := each.partition("=")[0]) in before else each for each in now or []]
    positional = [[each for each in side if each.startswith("POSITIONAL")] for side in (now or [], before)]
    added = set(now or []) - set(before)
    is_kept = set(before) <= set(now or []) and positional[0][: len(positional[1])] == positional[1]
    return is_kept and all("=" in each or each.startswith("VAR_") for each in added)


@pytest.mark.parametrize("path", RELEASES, ids=lambda path: path.parent.name)
def test_every_released_name_keeps_its_parameters(path):
    released, now = json.loads(path.read_text()), surface()
    assert sorted(released.keys() - now.keys()) == []
    assert [name for name, before in released.items() if not still_accepts(now[name], before)] == []


@pytest.mark.parametrize(
    ("now", "accepted"),
    [
        (["POSITIONAL_OR_KEYWORD a", "KEYWORD_ONLY b=1", "KEYWORD_ONLY c=2"], True),
        (["POSITIONAL_OR_KEYWORD a", "KEYWORD_ONLY b=1", "KEYWORD_ONLY c"], False),
        (["POSITIONAL_OR_KEYWORD a", "KEYWORD_ONLY b=2"], False),
        (["POSITIONAL_OR_KEYWORD c=2", "POSITIONAL_OR_KEYWORD a", "KEYWORD_ONLY b=1"], False),
        (["POSITIONAL_OR_KEYWORD a=None", "KEYWORD_ONLY b=1"], True),
        (None, False),
    ],
)
def test_the_comparison_sees_breaks(now, accepted):
    assert still_accepts(now, ["POSITIONAL_OR_KEYWORD a", "KEYWORD_ONLY b=1"]) == accepted
