"""`average` and `predict`. Run as a script, this file is the job of the test on two ranks."""

import pytest
import torch
import torch.distributed as dist
from support import NoLength, Wrapped, finish, run, start, torchrun
from torch import nn
from torch.utils.data import BatchSampler, DataLoader, DistributedSampler, RandomSampler
from tqdm import tqdm

import fnhooks as fh


def mean(model, batch):
    fh.emit("emitted", batch.mean())
    return batch.mean()


def same(model, batch):
    return batch


def test_a_time_first_batch_and_what_it_emits_weigh_as_the_loader_has_counted():
    samples = [torch.zeros(5)] * 8 + [torch.full([5], 9.0)]
    loader = DataLoader(samples, 8, collate_fn=nn.utils.rnn.pad_sequence)
    metrics = run(fh.evaluate(fh.average(mean, loader)), 1).metrics
    assert metrics == {"val/loss": 1, "val/emitted": 1}


def test_without_a_loader_tensors_of_unequal_lengths_are_refused():
    with pytest.raises(ValueError, match="batch_size="):
        fh.average(lambda model, batch: 0, [(torch.ones(5, 2), torch.ones(2))])(None)


@pytest.mark.parametrize("options", [{}, {"num_workers": 1, "persistent_workers": True}])
def test_predict_joins_nested_outputs_in_the_data_sets_order(options):
    loader = DataLoader(range(5), 2, shuffle=True, **options)
    outputs = fh.predict(
        lambda model, batch: {"a": (batch, list(map(str, batch.tolist())))}, loader
    )
    for _ in range(2):
        numbers, texts = outputs(None)["a"]
        assert numbers.tolist() == [0, 1, 2, 3, 4] and texts == list("01234")
    assert sorted(torch.cat(list(loader)).tolist()) == [0, 1, 2, 3, 4]


def test_predict_copies_an_output_that_the_next_batch_overwrites():
    output = torch.zeros(1)
    assert fh.predict(lambda model, batch: output.fill_(batch), [1, 2])(None).tolist() == [1, 2]


def test_predict_refuses_what_it_cannot_join():
    with pytest.raises(TypeError, match="each sample"):
        fh.predict(lambda model, batch: batch[:1], DataLoader(range(4), 2))(None)
    with pytest.raises(ValueError, match="shapes"):
        fh.predict(same, [torch.ones(1, 2), torch.ones(1, 3)])(None)
    with pytest.raises(ValueError, match="at least one"):
        fh.predict(same, [])(None)


def test_predict_takes_arrays_collated_texts_and_a_wrapper_around_a_shuffling_loader():
    loader = DataLoader(list(enumerate("abcde")), 2, shuffle=True)
    outputs = fh.predict(lambda model, batch: (batch[0].numpy(), batch[1]), Wrapped(loader))
    numbers, texts = outputs(None)
    assert numbers.tolist() == [0, 1, 2, 3, 4] and texts == list("abcde")


def test_predict_orders_the_batches_of_a_data_set_that_is_indexed_by_lists():
    values = torch.arange(5)
    loader = DataLoader(values, None, sampler=BatchSampler(RandomSampler(values), 2, False))
    assert fh.predict(same, loader)(None).tolist() == [0, 1, 2, 3, 4]


def test_an_output_for_each_sample_is_no_metric_in_a_last_batch_of_one():
    def with_outputs(model, batch):
        fh.emit("scores", batch)
        return {"loss": batch.mean(), "logits": batch[:, None], "twice": 2 * batch.numpy().mean()}

    loader = DataLoader(torch.tensor([0.0, 0, 9]), 2)
    metrics = run(fh.evaluate(fh.average(with_outputs, loader)), 1).metrics
    assert "val/logits" not in metrics and metrics["val/twice"] == 6
    assert metrics["val/loss"] == 3 and metrics["val/scores"].tolist() == [0, 0]


def test_padding_that_cannot_be_taken_out_is_refused():
    loader = DataLoader(range(3), sampler=DistributedSampler(range(3), 2, 0))
    with pytest.raises(ValueError, match="count twice"):
        fh.average(mean, NoLength(loader))


def test_two_ranks_count_each_sample_once_and_record_one_value():
    finish(start(*torchrun(), __file__))


def each_sample_counts_once():
    values = torch.tensor([9.0, 0, 0])
    for batch_size, options in [(1, {"shuffle": False}), (2, {}), (2, {"drop_last": True})]:
        loader = DataLoader(values, batch_size, sampler=DistributedSampler(values, **options))
        average = fh.average(mean, loader)
        assert average(None) == 3
        assert fh.predict(same, loader)(None).tolist() == [9, 0, 0]
        assert run(fh.evaluate(average), 1).metrics == {"val/loss": 3, "val/emitted": 3}
        alone = run(fh.main_process(fh.evaluate(average)), 1)
        assert dist.get_rank() or alone.metrics["val/loss"] == 3


def each_sample_counts_once_behind_a_bar_and_under_accelerate():
    from accelerate import Accelerator
    from accelerate.data_loader import prepare_data_loader

    values = torch.tensor([10.0, 1, 2, 3, 4])
    shared_out = DataLoader(values, 2, sampler=DistributedSampler(values))
    prepared = Accelerator(cpu=True).prepare(DataLoader(values, 2, shuffle=True))
    split = prepare_data_loader(DataLoader(values, 4), split_batches=True)
    for data in (tqdm(shared_out), prepared, tqdm(prepared), split):
        assert fh.average(mean, data)(None) == pytest.approx(4)
        assert fh.predict(same, data)(None).tolist() == values.tolist()
    with pytest.raises(ValueError, match="count twice"):
        fh.average(mean, prepare_data_loader(DataLoader(values, 2, sampler=[0, 1, 2])))


def predict_gives_each_sample_once_however_the_ranks_share_them(rank):
    values = torch.arange(5)
    whole, by_turns = DataLoader(values, 2), DataLoader(values, 2, sampler=range(rank, 5, 2))
    for data in (whole, by_turns, DataLoader(values.chunk(2)[rank], 2)):
        assert fh.predict(same, data, all_ranks=True)(None).tolist() == values.tolist()


def other_data_needs_all_ranks(rank):
    data = [torch.tensor([float(rank)])]
    with pytest.raises(ValueError, match="all_ranks"):
        fh.average(mean, data)(None)
    assert fh.average(mean, data, all_ranks=True)(None) == 0.5
    assert fh.average(mean, data, all_ranks=False)(None) == rank
    assert fh.predict(same, data, all_ranks=True)(None).tolist() == [0, 1]


def gradients_with_uneven_batches_do_not_hang(rank):
    def slope(model, batch):
        with torch.enable_grad():
            batch = batch.clone().requires_grad_()
            return torch.autograd.grad(model(batch).sum(), batch)[0].mean()

    model = nn.parallel.DistributedDataParallel(nn.BatchNorm1d(1))
    hook = fh.evaluate(fh.average(slope, [torch.ones(2, 1)] * (1 + 2 * rank)))
    state = fh.fit(fh.State(model), "ab", lambda state, batch: None, hook)
    assert state.metrics["val/loss"] == pytest.approx(1, abs=1e-3)


if __name__ == "__main__":
    dist.init_process_group("gloo")
    rank = dist.get_rank()
    each_sample_counts_once()
    each_sample_counts_once_behind_a_bar_and_under_accelerate()
    predict_gives_each_sample_once_however_the_ranks_share_them(rank)
    other_data_needs_all_ranks(rank)
    gradients_with_uneven_batches_do_not_hang(rank)
    state = run(fh.chain(fh.evaluate(lambda _: rank), fh.track_best("val/loss", mode="min")), 1)
    assert state.metrics["val/loss"] == state.best["val/loss"].value == 0.5
    dist.destroy_process_group()
