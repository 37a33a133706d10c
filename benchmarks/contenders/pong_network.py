"""The layers of rlfleet's image encoders, for a peer that is measured on Pong."""

from torch import nn

#: By the side of a frame: 42 has the compact encoder, and 84 the standard one, which is DQN's.
WIDTH = {42: 256, 84: 512}


def encoder(frame_size: int) -> nn.Module:
    if frame_size == 42:
        convolutions = [nn.Conv2d(4, 16, 4, 2), nn.Conv2d(16, 32, 4, 2)]
        features = 32 * 9 * 9
    else:
        convolutions = [nn.Conv2d(4, 32, 8, 4), nn.Conv2d(32, 64, 4, 2), nn.Conv2d(64, 64, 3, 1)]
        features = 64 * 7 * 7
    layers = [layer for convolution in convolutions for layer in (convolution, nn.ReLU())]
    return nn.Sequential(*layers, nn.Flatten(), nn.Linear(features, WIDTH[frame_size]), nn.ReLU())
