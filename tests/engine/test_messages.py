"""Where a warning points, and which rank gives it."""

import pytest

import fnhooks as fh
from fnhooks.engine import ranks
from fnhooks.engine.messages import warn


def test_a_warning_points_at_the_users_line():
    with pytest.warns(UserWarning, match="false") as caught:
        fh.fit(fh.State(), [0], lambda state, batch: None, fh.run_command("false"))
    assert [warning.filename for warning in caught] == [__file__]


def test_another_rank_tells_only_what_rank_0_may_not_know():
    def tell():
        warn("all know this")
        warn("a worker died", any_rank=True)

    with ranks.use_world(ranks.World(1, 2)), pytest.warns(UserWarning, match="rank 1") as caught:
        tell()
    assert len(caught) == 1
