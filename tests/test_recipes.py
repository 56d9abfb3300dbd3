"""What the recipes promise beyond running, which test_package.py checks."""

import re

import pytest
from support import ROOT

import fnhooks as fh
from fnhooks.testing import check_resume


@pytest.fixture
def rl():
    page = (ROOT / "docs" / "recipes.md").read_text()
    names = {"__name__": "__main__"}
    exec(re.search(r"## Reinforcement.*?```python\n(.*?)```", page, re.DOTALL)[1], names)
    return names


def test_the_rl_recipe_resumes_bit_for_bit_because_it_saves_its_environment(rl):
    check_resume(rl["train"], steps=8, cuts=[1, 5])
    unbroken = rl["train"](fh.chain(), None)
    assert unbroken.model[0].weight.equal(rl["train"](fh.chain(), "runs/rl").model[0].weight)

    rl["Game"].load_state_dict = lambda self, saved: None
    with pytest.raises(AssertionError, match="differs"):
        check_resume(rl["train"], steps=8, cuts=[5])
