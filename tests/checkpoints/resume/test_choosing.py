"""Where a run goes on, for each kind of listing."""

import pytest

from fnhooks.checkpoints.resume.history import Contents, Plan, choose

OURS, LONGER, OTHER = Contents("x", [1, 3]), Contents("x", [2, 4]), Contents("y", [9])
DAMAGED = Contents(None, [5], is_damaged=True)
FOREIGN = Contents(None, [5])  # Sound files that fnhooks did not write.
NEWEST_FILE = Contents("x", [3], parent="a")
OLDER_FILE = Contents("x", [1], parent="a", is_outdated=True)


@pytest.mark.parametrize(
    ("listing", "resume", "folders", "tried", "is_branch"),
    [
        ({"a": OURS}, "a", "a", "a3 a1", False),
        ({"a": OURS}, "a", "", "a3 a1", False),
        ({"a": OURS}, "ba", "b", "a3 a1", True),
        ({"a": OURS, "b": LONGER}, "ab", "a", "b4 a3 b2 a1", False),
        ({"a": OURS, "b": LONGER}, "a", "ab", "b4 a3 b2 a1", False),
        ({"a": OURS, "b": OURS}, "ab", "ab", "a3 b3 a1 b1", False),
        ({"a": OURS, "b": OTHER}, "ab", "a", "a3 a1", False),
        ({"a": OURS, "b": DAMAGED}, "a", "ab", "b5 a3 a1", False),
        ({"a": DAMAGED, "b": OURS}, "ab", "a", "a5 b3 b1", True),
        ({"f": NEWEST_FILE, "a": OURS, "b": LONGER}, "f", "ab", "f3", False),
        ({"f": OLDER_FILE}, "f", "", "f1", True),
        ({"f": DAMAGED._replace(parent="a"), "a": OURS}, "f", "a", "f5", True),
    ],
)
def test_the_runs_checkpoints_are_tried_from_the_newest(listing, resume, folders, tried, is_branch):
    candidates = choose(listing, list(resume), list(folders)).candidates
    assert [f"{found.place}{found.step}" for found in candidates] == tried.split()
    assert {found.is_branch for found in candidates} == {is_branch}


@pytest.mark.parametrize(
    ("listing", "resume", "folders", "plan"),
    [
        ({}, "a", "a", Plan()),
        ({}, "a", "", Plan(missing="a")),
        ({}, "a", "b", Plan(missing="a")),
        ({}, "ab", "", Plan(missing="b")),
        ({"a": OURS}, "", "a", Plan(refused="a")),
        ({"a": OURS}, "b", "a", Plan(refused="a")),
        ({"a": OURS, "b": OTHER}, "ab", "ab", Plan(refused="b")),
        ({"a": OURS, "b": FOREIGN}, "a", "ab", Plan(refused="b")),
        ({"a": OURS, "b": LONGER}, "a", "b", Plan(refused="b")),
        ({"f": OLDER_FILE, "a": OURS}, "f", "a", Plan(refused="a")),
    ],
)
def test_a_run_with_nothing_to_continue_starts_afresh_or_is_refused(listing, resume, folders, plan):
    absent = set(resume) - set(listing)
    assert choose(listing, list(resume), list(folders), absent=absent) == plan


@pytest.mark.parametrize(("state", "refused"), [(("x", 3), None), (("x", 2), "a"), (("y", 3), "a")])
def test_a_returned_state_goes_on_in_its_folder_unless_that_is_ahead(state, refused):
    assert choose({"a": OURS}, [], ["a"], state) == Plan(refused=refused)
