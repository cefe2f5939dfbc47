"""A loss that becomes NaN: the logarithm of a probability that has rounded to 0."""

import torch

torch.manual_seed(0)
model = torch.nn.Linear(8, 4)
optimiser = torch.optim.SGD(model.parameters(), lr=0.1)
probabilities = model(300 * torch.randn(16, 8)).softmax(-1)
loss = -(torch.eye(4).repeat(4, 1) * probabilities.log()).sum()
loss.backward()
optimiser.step()
