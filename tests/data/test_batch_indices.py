import pytest
import torch
from support import pause_at, rows_in
from torch.utils.data import DataLoader, IterableDataset

import fnhooks as fh
from fnhooks.data.batch_indices import with_sizes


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


def train(data, *hooks, **options):
    """The loss and its gradient are the mean of the samples."""
    model = torch.nn.Linear(1, 1)
    torch.nn.init.ones_(model.bias)
    state = fh.State(model, torch.optim.SGD(model.parameters(), lr=0))
    step = fh.backprop(lambda model, batch: model.bias * batch.float().mean())
    return fh.fit(state, data, step, fh.chain(*hooks), **options)


@pytest.mark.parametrize(
    ("dataset", "options"),
    [
        (range(5), {"batch_size": 2}),
        (range(5), {"batch_sampler": [[0], [1, 2, 3], [4]]}),
        (range(5), {"batch_sampler": [[0], [1, 2, 3], [4]], "num_workers": 1}),
        (Five(), {"batch_size": 2}),
        (Five(), {"batch_size": 2, "num_workers": 1}),
    ],
)
def test_a_group_and_a_resumed_row_weigh_each_sample_alike(dataset, options):
    def loader():
        return DataLoader(dataset, collate_fn=time_first, **options)

    assert train(loader(), accumulate=3).model.bias.grad.item() == pytest.approx(2)
    hooks = [fh.every_epoch()(fh.log(fh.jsonl("log"))), fh.checkpoint("a")]
    train(loader(), *hooks, pause_at(1))
    train(loader(), *hooks, resume="a")
    samples_after_pause = torch.cat(list(loader())[1:], dim=1).float()
    assert rows_in("log")[-1]["loss"] == pytest.approx(samples_after_pause.mean().item())


def test_accumulating_labels_of_tokens_needs_the_line_that_the_error_gives():
    def fit(**options):
        model = torch.nn.Linear(1, 1)
        texts = [{"labels": torch.tensor([[0, -100, -100]])}, {"labels": torch.full((1, 3), 4)}]
        step = fh.backprop(lambda m, text: m.bias * 0 + text["labels"].max(), **options)
        state = fh.State(model, torch.optim.SGD(model.parameters()))
        return fh.fit(state, texts, step, accumulate=2)

    with pytest.raises(ValueError, match="batch_size=lambda"):
        fit()
    assert fit(batch_size=lambda batch: (batch["labels"] != -100).sum()).metrics["loss"] == 3
