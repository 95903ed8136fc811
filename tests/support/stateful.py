"""A module whose buffers a function may change."""

import torch


class Stateful(torch.nn.Module):
    def __init__(self, step, **buffers):
        super().__init__()
        self.step = step
        for name, tensor in buffers.items():
            self.register_buffer(name, tensor)

    def forward(self, *inputs):
        return self.step(self, *inputs)
