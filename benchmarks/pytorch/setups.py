"""The configurations of the PyTorch baseline. This module does not import PyTorch."""

from typing import NamedTuple


class Setup(NamedTuple):
    """Stock is as the published MME and CDAN code runs: float32, eager, Pillow in loader workers.

    Tuned holds the images on the device, and uses channels last and a fused optimizer.
    """

    tuned: bool = False
    precision: str = "float32"
    compile: str = ""  # A mode of torch.compile; empty: eager.
    one_thread: bool = False
    captured: bool = False  # The whole step is one CUDA graph. Only for timing a step.

    def __str__(self) -> str:
        mode = f"compiled ({self.compile})" if self.compile else "eager"
        return (
            f"{self.precision}, {mode}"
            + ", one thread" * self.one_thread
            + ", one graph" * self.captured
        )


STOCK = Setup()
