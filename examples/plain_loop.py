"""Hybrid Batch Normalisation in an ordinary PyTorch loop."""

import torch
from torch import nn
from torch.utils.data import DataLoader, TensorDataset

import fedkeel.nn

torch.manual_seed(0)
points = torch.randn(1200, 2)
outside = (points.norm(dim=1) > 1.2).long()
train = TensorDataset(points[:1000], outside[:1000])

model = nn.Sequential(nn.Linear(2, 32), nn.BatchNorm1d(32), nn.ReLU(), nn.Linear(32, 2))
model = fedkeel.nn.convert(model)
optimiser = torch.optim.SGD(model.parameters(), lr=0.02)  # After convert, which adds parameters.

for _ in range(3):
    for inputs, labels in DataLoader(train, batch_size=4, shuffle=True):
        optimiser.zero_grad()
        nn.functional.cross_entropy(model(inputs), labels).backward()
        optimiser.step()

fedkeel.nn.calibrate(model, DataLoader(train, batch_size=64))
guesses = model.eval()(points[1000:]).argmax(1)
print(f"accuracy {(guesses == outside[1000:]).float().mean():.3f}")
