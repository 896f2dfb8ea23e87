"""The networks, as plain one-device PyTorch."""

from xdeepfm.model.cin.module import CIN

__all__ = ["CIN"]
