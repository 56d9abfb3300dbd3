import pytest
import torch

from fnhooks.data.object_graph import ObjectGraph


@pytest.mark.parametrize(
    ("file", "is_followed"),
    [
        ("/home/me/project/data.py", True),
        ("/home/me/.local/lib/python3.11/site-packages/package/data.py", False),
        ("/usr/lib/python3/dist-packages/package/data.py", False),
    ],
)
def test_the_walk_stays_out_of_packages_wherever_they_are_installed(file, is_followed):
    names = {"registry": (registry := object())}
    exec(compile("def collate(batch): return registry", file, "exec"), names)
    reached = ObjectGraph(skip_iterators=False).walk(names["collate"], lambda value: True)
    assert (registry in reached.values()) == is_followed


def test_the_walk_never_reads_a_tensor_that_is_a_key():
    weight = torch.tensor([1234.0])
    reached = ObjectGraph(skip_iterators=False).walk({weight: {"moment": []}}, lambda value: True)
    assert list(reached) == ["", ".0", ".0.moment"]
