"""Whatever is saved can be loaded, or is refused when saving."""

import collections
import tempfile
from pathlib import Path

import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st
from hypothesis.extra import numpy as arrays

from fnhooks.checkpoints.storage import files
from fnhooks.checkpoints.storage.encoding import TAG

numbers = st.integers() | st.sampled_from([2**63, -(2**64), 2**1999, 2**2040, -(10**4000)])
text = st.text(st.characters(exclude_categories=[]), max_size=4) | st.sampled_from([TAG, "args"])
keys = st.recursive(numbers | text | st.none() | st.booleans(), st.tuples, max_leaves=3)
dtypes = arrays.scalar_dtypes() | arrays.unicode_string_dtypes(max_len=2)
leaves = st.one_of(
    keys,
    st.floats(),
    st.complex_numbers(),
    st.binary(max_size=3),
    st.builds(range, numbers),
    st.sets(keys, max_size=1) | st.frozensets(keys, max_size=1),
    arrays.arrays(dtypes, arrays.array_shapes(min_dims=0, min_side=0, max_side=2)),
    st.builds(
        lambda x, kind: torch.tensor([x]).to(kind),
        st.floats(),
        st.sampled_from([torch.bfloat16, torch.bool]),
    ),
)


def containers(inner):
    items, pairs = st.lists(inner, max_size=3), st.dictionaries(keys, inner, max_size=3)
    kinds = [dict, collections.OrderedDict, lambda d: collections.defaultdict(list, d)]
    return st.one_of(
        *(items.map(kind) for kind in (list, tuple, collections.deque)),
        *(pairs.map(kind) for kind in kinds),
        st.dictionaries(keys, numbers, max_size=2).map(collections.Counter),
    )


def again(value):
    with tempfile.TemporaryDirectory() as folder:
        files.prepare(path := Path(folder, "a.pt"), {"kind": "test", "value": value})()
        return files.read(path)


@given(st.recursive(leaves, containers, max_leaves=8))
def test_a_value_comes_back_as_it_was_or_is_refused_when_saving(value):
    try:
        files.prepare(Path("never written"), {"value": value})
    except TypeError as error:
        assert "a key of" in str(error) or "array(" in repr(value)
    else:
        assert repr(again(value)["value"]) == repr(value)


@pytest.mark.parametrize("value", [{"a": b""}, {TAG: 1}, 2**3000], ids=["plain", "tag", "long"])
def test_every_file_has_the_current_version(value):
    saved = again(value)
    assert (saved["format"], saved["value"]) == (files.FORMAT, value)


def test_a_value_that_holds_itself_is_refused():
    (value := []).append(value)
    with pytest.raises(TypeError, match="holds itself"):
        again(value)
