"""Pictures and histograms of odd values are drawn whole, or the user is told."""

import io
import math

import numpy as np
import pytest
import torch
from PIL import Image
from support import run
from tensorboard.backend.event_processing.event_accumulator import EventAccumulator

import fnhooks as fh
from fnhooks.logs.media import bin_edges


def drawn(kind, **values):
    log = fh.log(fh.tensorboard("board"), media=dict.fromkeys(values, kind))
    run(log, 2, step=lambda state, batch: values)
    return EventAccumulator("board", size_guidance={"histograms": 0}).Reload()


@pytest.mark.parametrize(
    ("image", "levels"),
    [
        (torch.tensor([[-1.0, 0, 1]]), [0, 128, 255]),
        (torch.tensor([[-1.0, 0, 1]]).bfloat16(), [0, 128, 255]),
        (torch.tensor([[0.0, 100, 255]]), [0, 100, 255]),
        (torch.tensor([[-1e-3, 0, 1e-3]]), [0, 128, 255]),
        (torch.tensor([[-1e-4, 0.2]]), [0, 51]),
        (torch.tensor([[0, 100, 200]]), [0, 100, 200]),
        (torch.tensor([[0, 1]]), [0, 255]),
        (torch.tensor([[False, True]]), [0, 255]),
        (torch.tensor([[0.2, 1.0001]]), [51, 255]),
        (torch.tensor([[math.nan, 0.2, math.inf]]), [0, 51, 255]),
        (torch.tensor([[0.2 + 1j]]), [51]),
        (np.array([[0, 0.2]])[:, ::-1], [51, 0]),
        (Image.fromarray(np.array([[0, 200, 1000]], "uint16")), [0, 51, 255]),
    ],
)
def test_an_image_is_drawn_whole(image, levels):
    encoded = drawn("image", a=image).Images("a")[-1].encoded_image_string
    assert np.array(Image.open(io.BytesIO(encoded)))[0, :, 0].tolist() == levels


def test_an_image_with_its_channels_last_gets_a_remedy_and_costs_no_other_image():
    image = torch.ones(8, 6, 3)
    with pytest.warns(UserWarning, match=r"movedim\(-1, -3\)"):
        board = drawn("image", a=image, b=image.movedim(-1, -3))
    assert (board.Images("b")[0].height, board.Images("b")[0].width) == (8, 6)


@pytest.mark.parametrize(
    "values",
    [[1e30, 1e30], [-1e25, 0, 1e25], [1, 1 + 2e-16], [0, 0], [1e-20, 2e-20], [True, False]],
)
def test_a_histogram_counts_every_value(values):
    array = np.array(values)
    assert sum(drawn("histogram", a=array).Histograms("a")[0].histogram_value.bucket) == len(array)
    assert np.histogram(array * 1.0, bin_edges(array * 1.0))[0].sum() == len(array)


def test_a_histogram_leaves_out_what_is_not_finite():
    board = drawn("histogram", a=torch.tensor([1, math.nan, math.inf]))
    assert board.Histograms("a")[0].histogram_value.num == 1
