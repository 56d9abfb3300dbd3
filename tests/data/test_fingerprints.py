"""The checksum of a batch."""

import numpy as np
import pytest
import torch

from fnhooks.data.fingerprints import of_batch


class Image(torch.Tensor):
    @classmethod
    def __torch_function__(cls, *arguments, **options):
        pytest.fail("The batch's own code has run.")


@pytest.mark.parametrize(
    "make",
    [
        np.float64,
        str,
        lambda x: torch.tensor([x + 1j]),
        lambda x: {"x": [np.array([int(x)])]},
        lambda x: torch.Tensor._make_subclass(Image, torch.tensor(x)),
    ],
)
def test_equal_batches_have_one_checksum_and_others_another(make):
    assert of_batch(make(1.0)) == of_batch(make(1.0)) != of_batch(make(2.0))


def test_text_and_floats_beside_a_tensor_do_not_count():
    def batch(folder, seconds):
        return torch.ones(2), f"{folder}/cat.png", torch.tensor([seconds], dtype=torch.float64)

    assert of_batch(batch("node1", 1.5)) == of_batch(batch("node2", 2.5))


def test_a_batch_that_cannot_be_read_has_no_checksum():
    assert of_batch([object(), torch.ones(2, device="meta"), torch.ones(2).to_sparse()]) is None
