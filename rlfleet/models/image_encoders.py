"""The default networks' convolutions."""

import contextlib
import math
from typing import Any

import torch
from gymnasium import spaces
from torch import Tensor, nn

from rlfleet.envs.spaces import byte_scale, channels_last
from rlfleet.errors import BadInput


def initialised(layer: Any, gain: float = math.sqrt(2)) -> nn.Module:
    nn.init.orthogonal_(layer.weight, gain)
    nn.init.zeros_(layer.bias)
    return layer


class ImageEncoder(nn.Module):
    """Convolutions and a linear layer: those of DQN for large images, and fewer for small grids."""

    def __init__(self, leaf: spaces.Box, shape: tuple[int, int, int]) -> None:
        super().__init__()
        self.shape = shape
        self.last = len(leaf.shape) >= 3 and channels_last(leaf)
        channels, height, width = shape
        stack, self.width = self.architecture(min(height, width))
        layers: list[nn.Module] = []
        for filters, kernel, stride in stack:
            layers += [initialised(nn.Conv2d(channels, filters, kernel, stride)), nn.ReLU(True)]
            channels = filters
            height, width = ((side - kernel) // stride + 1 for side in (height, width))
        self.convolutions: Any = nn.Sequential(*layers)
        self.linear = initialised(nn.Linear(channels * height * width, self.width))

    def architecture(self, side: int) -> tuple[list[tuple[int, int, int]], int]:
        """The filters, kernel size and stride of each convolution, and the linear layer's width."""
        if side >= 36:
            return [(32, 8, 4), (64, 4, 2), (64, 3, 1)], 512
        return [(16, 3, 1)] + [(32, 3, 2)] * (side > 16), 128

    def convolve(self, x: Tensor) -> Tensor:
        return self.convolutions(x)

    def forward(self, x: Tensor) -> Tensor:
        x = (x.movedim(-1, -3) if self.last else x).reshape(-1, *self.shape)
        # CPU kernels leave the channels last in memory, so flattening in that order needs no copy.
        return self.linear(self.convolve(x).permute(0, 2, 3, 1).flatten(1)).relu()


class CompactEncoder(ImageEncoder):
    """A small encoder for stacks of frames, which is fast on a CPU. It takes unscaled pixels.

    Its first layer sees the differences between frames, and the edges in the newest frame. This is
    our own addition: a small moving object, such as a ball, then stands out from the start of
    training. Scaling and differencing are linear, so we apply them to the kernels, which costs far
    less than applying them to every image.
    """

    def __init__(self, leaf: spaces.Box, shape: tuple[int, int, int]) -> None:
        super().__init__(leaf, shape)
        self.scale = byte_scale(leaf) or 1.0

    def architecture(self, side: int) -> tuple[list[tuple[int, int, int]], int]:
        if side < 10:
            raise BadInput(
                f"image_encoder='compact' needs images of 10 by 10 or more, not {self.shape}."
            )
        return [(16, 4, 2), (32, 4, 2)], 256

    def convolve(self, x: Tensor) -> Tensor:
        first, second = self.convolutions[::2]
        motion = 8 * first.weight[:, :-1]
        newest = 4 * first.weight[:, -1:]
        edges = newest - newest.mean((2, 3), keepdim=True)
        kernels = torch.cat([-motion, edges], 1) + torch.cat([torch.zeros_like(edges), motion], 1)
        # Move the channels last in memory, which is oneDNN's fastest layout, while they are bytes.
        x = torch.stack(x.unbind(1), -1).permute(0, 3, 1, 2)
        convolve = _convolve_pairs if self._in_bfloat16(x) else _convolve
        x = convolve(x, self.scale * kernels, first.bias).relu_()
        return convolve(x, second.weight, second.bias).relu_()

    def forward(self, x: Tensor) -> Tensor:
        fast = self._in_bfloat16(x)
        with torch.autocast("cpu", torch.bfloat16) if fast else contextlib.nullcontext():
            return super().forward(x).float()

    def _in_bfloat16(self, x: Tensor) -> bool:
        """Only in a learner on a CPU with such instructions. Workers' batches are too small."""
        on_cpu = self.training and x.device.type == "cpu"
        return on_cpu and bool(torch.cpu.get_capabilities().get("avx512_bf16"))


def _convolve(x: Tensor, kernels: Tensor, bias: Tensor) -> Tensor:
    return nn.functional.conv2d(x.float(), kernels, bias, 2)


def _convolve_pairs(x: Tensor, kernels: Tensor, bias: Tensor) -> Tensor:
    """The same convolution in bfloat16, with each pair of neighbouring pixels taken as one.

    That doubles the channels without a copy, and so fills more of the CPU's registers.
    """

    def pairs(y: Tensor) -> Tensor:
        even = y[..., : y.shape[3] // 2 * 2].permute(0, 2, 3, 1)  # no kernel reaches an odd column
        return even.reshape(*even.shape[:2], -1, 2 * y.shape[1]).permute(0, 3, 1, 2).bfloat16()

    return nn.functional.conv2d(pairs(x), pairs(kernels), bias, (2, 1))
