import copy
from collections import OrderedDict

import pytest
import torch
from support import assert_same, idle
from torch import nn

import fnhooks as fh


def body():
    return nn.Sequential(nn.Linear(2, 3), nn.BatchNorm1d(3))


def classifier(classes=2, head="head"):
    return nn.Sequential(OrderedDict({"body": body(), head: nn.Linear(3, classes)}))


def saved(model, *hooks, folder="a", **options):
    fh.fit(fh.State(model), [0], idle, fh.chain(*hooks, fh.checkpoint(folder, **options)))
    return model


@pytest.mark.parametrize("strict", [True, False])
@pytest.mark.parametrize(("head", "skip"), [("head", "head.*"), ("fc", ["head.*", "fc.*"])])
def test_skip_leaves_a_head_out_on_both_sides(head, skip, strict):
    old, new = saved(classifier()), classifier(5, head)
    fresh_head = copy.deepcopy(new[1])
    left_out = fh.load_weights("a", nn.DataParallel(new), skip=skip, strict=strict)
    assert_same([new.body, new[1]], [old.body, fresh_head])
    assert left_out == (None if strict else ([], []))


def test_what_is_not_skipped_must_still_fit():
    saved(classifier())
    with pytest.raises(ValueError, match=r"fc\.weight is missing"):
        fh.load_weights("a", classifier(head="fc"), skip="head.*")


@pytest.mark.parametrize("options", [{}, {"name": "ema"}])
@pytest.mark.parametrize("prefix", ["body.", "body"])
def test_prefix_loads_a_part_into_a_smaller_model(prefix, options):
    old = saved(classifier(), fh.ema(0.5))
    fh.load_weights("a", new := body(), prefix=prefix, **options)
    assert_same(new, old.body)


def test_with_a_prefix_skip_takes_the_models_names():
    old, new = saved(classifier()), body()
    bias = new[0].bias.clone()
    fh.load_weights("a", new, prefix="body.", skip="0.bias")
    assert_same([new[0].weight, new[0].bias], [old.body[0].weight, bias])


@pytest.mark.parametrize(
    "options",
    [{"skip": ["head.*", "haed.*"]}, {"prefix": "bod"}, {"prefix": "body.", "skip": "body.9.*"}],
)
def test_what_matches_nothing_is_refused_before_anything_is_loaded(options):
    saved(classifier())
    before = copy.deepcopy(new := classifier())
    with pytest.raises(ValueError, match=r"(skip|prefix) must"):
        fh.load_weights("a", new, **options)
    assert_same(new, before)


def test_the_error_for_a_wrong_shape_names_a_key_that_skip_takes():
    old = saved({"g": classifier(), "d": classifier()})
    new = {"g": classifier(5), "d": classifier()}
    with pytest.raises(ValueError, match=r"head\.weight has shape.*skip="):
        fh.load_weights("a", new, strict=False)
    fh.load_weights("a", new, skip="g.head.*")
    assert_same([new["g"].body, new["d"]], [old["g"].body, old["d"]])


def test_files_with_different_heads_are_averaged():
    one, two = saved(classifier(2)), saved(classifier(3), folder="b")
    fh.load_weights(["a", "b"], whole := classifier(4), skip="head.*")
    fh.load_weights(["a", "b"], part := body(), prefix="body.")
    assert_same(part, whole.body)
    assert_same(part[0].weight, (one.body[0].weight + two.body[0].weight) / 2)


def test_skip_and_prefix_reach_into_a_mapping_of_models():
    old = saved({"g": classifier(), "d": classifier()})
    fh.load_weights("a", new := {"g": classifier(5), "d": classifier(5)}, skip="head.*")
    fh.load_weights("a", parts := {"g": body(), "d": body()}, prefix="body.")
    fh.load_weights("a", part := body(), name="d", prefix="body.")
    assert_same([new["d"].body, parts["d"], part], [old["d"].body] * 3)
    fh.load_weights("a", other := {"g": classifier(), "c": body()}, skip=["d.*", "c.*"])
    assert_same(other["g"], old["g"])


def test_a_file_without_frozen_parameters_needs_the_same_base_only_where_it_is_loaded():
    old = classifier()
    old.head.requires_grad_(False)
    saved(old, trainable_only=True)
    with pytest.raises(ValueError, match="another base model"):
        fh.load_weights("a", nn.Linear(3, 2), prefix="head.")
    fh.load_weights("a", new := classifier(), skip="head.*")
    assert_same(new.body, old.body)
    assert not torch.equal(new.head.weight, old.head.weight)


def test_a_folders_checkpoint_is_loaded_once(monkeypatch):
    old = saved(classifier())
    loads, load = [], torch.load
    monkeypatch.setattr(
        torch, "load", lambda file, **options: loads.append(file) or load(file, **options)
    )
    fh.load_weights("a", new := classifier())
    assert_same(new, old)
    assert len(loads) == 1
