"""The hybrid layer, forward and backward, on one thread.

python -m benchmarks.layer
"""

import torch
from torch import nn

from benchmarks.figures import in_turns, ratios, shown
from fedkeel.nn import HybridBatchNorm


class Formula(HybridBatchNorm):
    """The training pass as docs/hbn.md writes it."""

    def forward(self, x):
        if not self.training:
            return super().forward(x)
        a, weight, bias, g_mean, g_var = (
            tensor.view(1, -1, 1, 1)
            for tensor in (
                1 - self.alpha.sigmoid(),
                self.weight,
                self.bias,
                self.global_mean,
                self.global_var,
            )
        )
        m = a * x.mean((0, 2, 3), keepdim=True) + (1 - a) * g_mean
        v = a * x.var((0, 2, 3), keepdim=True, correction=0) + (1 - a) * g_var
        return weight * (x - m) / torch.sqrt(v + self.eps) + bias


def compare(shapes, layout, turns, repeats, device="cpu"):
    inputs = [torch.randn(s).to(device, memory_format=layout).requires_grad_() for s in shapes]
    upstream = [torch.randn_like(x) for x in inputs]

    def work(kind):
        layers = [kind(shape[1]).to(device) for shape in shapes]

        def once():
            outputs = [layer(x) for layer, x in zip(layers, inputs, strict=True)]
            wanted = [*inputs, *(p for layer in layers for p in layer.parameters())]
            torch.autograd.grad(outputs, wanted, upstream)

        return once

    kinds = {"fedkeel": HybridBatchNorm, "formula": Formula, "stock": nn.BatchNorm2d}
    works = {name: work(kind) for name, kind in kinds.items()}
    seconds = in_turns(works, turns, repeats, finish=lambda: torch.zeros(1, device=device).item())
    print(f"{shapes}, {str(layout).removeprefix('torch.')}")
    print("  " + "; ".join(f"{name} {shown(s, ' ms', 1e3)}" for name, s in seconds.items()))
    print(f"  faster than the formula: {shown(ratios(seconds['formula'], seconds['fedkeel']))}")
    print(f"  against stock: {shown(ratios(seconds['fedkeel'], seconds['stock']))}")


if __name__ == "__main__":
    torch.set_num_threads(1)
    for layout in (torch.contiguous_format, torch.channels_last):
        compare([(4, 16, 32, 32), (4, 32, 16, 16), (4, 64, 8, 8)], layout, 20, 30)  # Simple-CNN's.
        compare([(32, 64, 56, 56)], layout, 12, 1)
