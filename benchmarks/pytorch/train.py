"""PyTorch's side of the training measurements."""

import tempfile
from collections.abc import Callable
from typing import Any

import torch
from ml_collections import ConfigDict
from torch.utils._python_dispatch import TorchDispatchMode
from torch.utils.flop_counter import flop_registry

from benchmarks.pytorch import data
from benchmarks.pytorch.biat import BiAT
from benchmarks.pytorch.networks import WIDTHS, Batch
from benchmarks.pytorch.setups import Setup
from benchmarks.pytorch.tsc import TSC
from benchmarks.timing import dispatch_task, time_calls

METHODS: dict[str, Any] = {"biat": BiAT, "tsc_cdan": TSC}
STAGES = (
    "accumulate_adversarial_gradients",
    "accumulate_minimax_gradients",
    "accumulate_gradients",
)


class Trainer:
    def __init__(self, config: ConfigDict, setup: Setup, device: str):
        torch.manual_seed(config.seed)
        if setup.one_thread:
            torch.set_num_threads(1)
        self.setup, self.device, self.step_count = setup, device, 0
        source, shots, target = data.load_splits(config.data)
        with torch.device(device):
            self.method = METHODS[config.method](config, len(source.labels.unique()), setup.tuned)

        def create_loader(images: data.Images) -> Any:
            loader: Any = (data.ResidentLoader if setup.tuned else data.StockLoader)(
                images, config, device
            )
            if setup.compile:
                loader.augment = torch.compile(loader.augment, dynamic=False)
            return loader

        self.target, self.target_labels = create_loader(target), target.labels
        self.batches = data.combine_streams(
            create_loader(source).iterate_training_batches(config.batch_size),
            create_loader(shots).iterate_training_batches(config.batch_size)
            if shots.paths
            else None,
            self.target.iterate_training_batches(config.batch_size * config.unlabeled_ratio),
        )
        if setup.tuned:
            torch.backends.cudnn.benchmark = torch.backends.cuda.matmul.allow_tf32 = True
            torch.set_flush_denormal(True)
            self.method.to(memory_format=torch.channels_last)
        if setup.compile:
            torch._dynamo.config.trace_autograd_ops = True  # A whole stage, backward passes too.
            for name in filter(lambda name: hasattr(self.method, name), STAGES):
                stage = torch.compile(getattr(self.method, name), mode=setup.compile)
                setattr(self.method, name, stage)

    def autocast(self) -> Any:
        # A step updates the weights between its stages, so bfloat16 copies cannot be cached.
        bfloat16 = self.setup.precision == "bfloat16"
        return torch.autocast(self.device, torch.bfloat16, bfloat16, cache_enabled=False)

    def step(self) -> None:
        batch = next(self.batches)
        if self.setup.compile:
            torch.compiler.cudagraph_mark_step_begin()
        with self.autocast():
            self.method.step(batch, self.step_count)
        self.step_count += 1

    def capture_step(self) -> Callable[[], None]:
        """Returns a step that replays one CUDA graph. Its schedules are constant."""
        for _ in range(3):  # cuDNN selects its algorithms, and the momentum is allocated.
            self.step()
        static_batch, graph = (
            Batch(*(x.clone() for x in next(self.batches))),
            torch.cuda.CUDAGraph(),
        )
        with torch.cuda.graph(graph), self.autocast():
            self.method.step(static_batch, self.step_count)

        def replay_step() -> None:
            for buffer, x in zip(static_batch, next(self.batches), strict=True):
                buffer.copy_(x)
            graph.replay()

        return replay_step

    def compute_accuracy(self, size: int) -> float:
        self.method.eval()
        with torch.no_grad(), self.autocast():
            predicted = torch.cat(
                [self.method.output(x).argmax(1) for x in self.target.iterate_test_batches(size)]
            )
        self.method.train()
        return 100 * (predicted.cpu() == self.target_labels).float().mean().item()


def get_synchronizer(device: str) -> Callable[[], None]:
    return torch.cuda.synchronize if device == "cuda" else lambda: None


def time_steps(
    config: dict, setup: list, device: str, seconds: float, brief: bool
) -> dict[str, Any]:
    trainer = Trainer(ConfigDict(config), Setup(*setup), device)
    step = trainer.capture_step() if trainer.setup.captured else trainer.step
    result = time_calls(step, get_synchronizer(device), seconds, brief)
    if not all(x.isfinite().all() for x in trainer.method.parameters()):
        raise FloatingPointError("The weights are not finite.")
    return result | {
        "device_bytes": torch.cuda.max_memory_allocated() if device == "cuda" else None
    }


def run_training(config: dict, setup: list, device: str) -> dict[str, Any]:
    """Trains, evaluates and saves as often as our loop does."""
    trainer = Trainer(ConfigDict(config), Setup(*setup), device)
    large = trainer.setup.tuned and (device == "cuda" or config["model"]["backbone"] == "small")
    for step in range(1, config["num_steps"] + 1):
        trainer.step()
        last = step == config["num_steps"]
        if last or step % config["eval_every"] == 0:
            accuracy = trainer.compute_accuracy(512 if large else config["batch_size"])
        if last or step % config["checkpoint_every"] == 0:
            with tempfile.TemporaryFile() as file:
                torch.save(trainer.method.state_dict(), file)
    return {"accuracy": accuracy}


class FlopCounter(TorchDispatchMode):
    """Like FlopCounterMode, which cannot handle a gradient with respect to an input."""

    total = 0

    def __torch_dispatch__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        output = func(*args, **kwargs or {})
        if formula := flop_registry.get(func.overloadpacket):
            self.total += formula(*args, **kwargs or {}, out_val=output)
        return output


def count_flops(config: Any) -> dict[str, Any]:
    """Counts one step's matrix multiplications and convolutions, on the meta device."""
    config = ConfigDict(config)
    class_count = len(data.read_class_directories(config.data.source).labels.unique())
    n, crop, frozen = config.batch_size, config.data.crop, config.model.freeze == "all"
    shots = n if config.data.shots else 0
    with torch.device("meta"), FlopCounter() as counter:
        x = torch.empty(n, *([WIDTHS[config.model.backbone]] if frozen else [3, crop, crop]))
        labels, target = torch.empty(n, dtype=torch.long), torch.cat([x] * config.unlabeled_ratio)
        method = METHODS[config.method](config, class_count)
        method.step(Batch(x, labels, x[:shots], labels[:shots], target), 0)
    return {"flops": counter.total}


def measure_peak_flops(size: int, seconds: float, device: str) -> dict[str, Any]:
    """Returns the FLOP/s of a large matrix multiplication, by precision."""

    def measure_rate(dtype: str) -> float:
        x = torch.randn(size, size, dtype=getattr(torch, dtype), device=device)
        return 2 * size**3 / time_calls(lambda: x @ x, get_synchronizer(device), seconds)["seconds"]

    torch.backends.cuda.matmul.allow_tf32 = True  # As JAX does by default.
    return {dtype: measure_rate(dtype) for dtype in ("float32", "bfloat16")}


if __name__ == "__main__":
    dispatch_task(globals())
