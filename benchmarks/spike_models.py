"""Small real models whose losses are of different kinds, for judging `on_spike`.

Each builder returns a model, an optimizer, a loader and a loss function. The images are the UCI
optical digits of E. Alpaydin and C. Kaynak, and the text is the help that comes with Python.
"""

import functools
import itertools
from pydoc_data.topics import topics

import torch
from sklearn.datasets import load_digits
from torch import nn
from torch.nn import functional
from torch.utils.data import DataLoader, TensorDataset


@functools.cache
def digits():
    found = load_digits()
    return torch.tensor(found.data, dtype=torch.float32) / 16, torch.tensor(found.target)


def mlp(*widths):
    layers = [m for a, b in itertools.pairwise(widths) for m in (nn.Linear(a, b), nn.ReLU())]
    return nn.Sequential(*layers[:-1])


def parts(model, tensors, batch_size, loss_fn, lr=1e-3):
    loader = DataLoader(TensorDataset(*tensors), batch_size, shuffle=True)
    return model, torch.optim.Adam(model.parameters(), lr, fused=True), loader, loss_fn


def classifier(batch_size, smoothing=0.0, model=None):
    def loss_fn(model, batch):
        return functional.cross_entropy(model(batch[0]), batch[1], label_smoothing=smoothing)

    return parts(model or mlp(64, 64, 10), digits(), batch_size, loss_fn, lr=3e-3)


def convolutional():
    layers = nn.Unflatten(1, (1, 8, 8)), nn.Conv2d(1, 8, 3), nn.BatchNorm2d(8), nn.ReLU()
    return classifier(32, model=nn.Sequential(*layers, nn.Flatten(), nn.Dropout(), mlp(288, 10)))


def text(batch_size):
    codes = torch.tensor(list("".join(topics.values()).encode("ascii", "ignore")[:200_000]))
    model = nn.Sequential(nn.Embedding(128, 12), nn.Flatten(-2), mlp(48, 64, 128))

    def loss_fn(model, batch):
        windows = batch[0].unfold(1, 5, 1).flatten(0, 1)
        return functional.cross_entropy(model(windows[:, :4]), windows[:, 4])

    return parts(model, [codes.view(-1, 50)], batch_size, loss_fn, lr=3e-3)


def heavy_tails():
    x = torch.randn(8000, 8)
    y = 3 * x[:, :4].sin().sum(1, keepdim=True) + 0.3 * torch.distributions.StudentT(3).sample(
        [8000, 1]
    )
    return parts(mlp(8, 64, 1), (x, y), 32, lambda m, b: functional.mse_loss(m(b[0]), b[1]), 3e-3)


def likelihood():
    def loss_fn(model, batch):
        mean, log_spread = model(batch[0]).unbind(1)
        return (log_spread + ((batch[1] - mean) / log_spread.exp()).square() / 2).mean()

    x = torch.randn(8000, 4)
    return parts(mlp(4, 64, 2), (x, x.sin().sum(1) / 4 + 0.03 * torch.randn(8000)), 64, loss_fn)


def denoiser():
    def loss_fn(model, batch):
        noise = torch.rand(len(batch[0]), 1) * torch.randn_like(batch[0])
        return functional.mse_loss(model(batch[0] + noise), batch[0])

    return parts(mlp(64, 128, 64), digits()[:1], 16, loss_fn)


def contrastive():
    def loss_fn(model, batch):
        a, b = (functional.normalize(model(functional.dropout(batch[0], 0.2))) for _ in "ab")
        return functional.cross_entropy(a @ b.T / 0.1, torch.arange(len(a)))

    return parts(mlp(64, 64, 16), digits()[:1], 48, loss_fn, lr=3e-3)


MODELS = {
    "a classifier near zero loss, batch 64": functools.partial(classifier, 64),
    "the same at batch 8": functools.partial(classifier, 8),
    "label smoothing, with a last batch of 5": functools.partial(classifier, 64, 0.1),
    "a CNN with BatchNorm and dropout": convolutional,
    "text at batch size 1": functools.partial(text, 1),
    "text at batch size 8": functools.partial(text, 8),
    "regression with heavy tails": heavy_tails,
    "a negative log-likelihood below zero": likelihood,
    "a denoiser with random noise levels": denoiser,
    "a contrastive loss": contrastive,
}
