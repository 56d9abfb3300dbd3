import pytest
import torch
from torch.utils.data import DataLoader, IterableDataset

from fnhooks.data.sizes import with_sizes


class Five(IterableDataset):
    def __iter__(self):
        return iter(range(5))


def time_first(samples):
    return torch.tensor(samples).expand(7, -1)


@pytest.mark.parametrize(
    ("dataset", "options", "expected"),
    [
        (range(5), {"batch_size": 2}, [2, 2, 1]),
        (range(5), {"batch_size": 2, "drop_last": True}, [2, 2]),
        (range(5), {"batch_size": 2, "num_workers": 1, "persistent_workers": True}, [2, 2, 1]),
        (range(5), {"batch_sampler": [[0], [1, 2, 3], [4]]}, [1, 3, 1]),
        (Five(), {"batch_size": 3}, [3, 2]),
        (Five(), {"batch_size": 3, "num_workers": 2}, [3, 3, 2, 2]),
    ],
)
def test_each_batch_comes_with_the_number_of_samples_collated(dataset, options, expected):
    loader = DataLoader(dataset, collate_fn=time_first, **options)
    pairs = list(with_sizes(loader))
    assert [size for _, size in pairs] == expected
    assert [batch.tolist() for batch, _ in pairs] == [batch.tolist() for batch in loader]


@pytest.mark.parametrize("data", [[1, 2], DataLoader([1, 2], batch_size=None)])
def test_data_that_no_loader_batches_has_no_sizes(data):
    assert list(with_sizes(data)) == [(1, None), (2, None)]
