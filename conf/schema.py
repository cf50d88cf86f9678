"""Typed schemas for the config groups. Never change a default: a case's identity leaves defaults out."""

from dataclasses import dataclass, field
from typing import Any, TypeVar, cast, get_args

from hydra.core.config_store import ConfigStore
from omegaconf import MISSING

from layerbench.impls.base import Mode
from layerbench.impls.dtypes import DType
from layerbench.impls.layers import Bias, Cell
from layerbench.impls.tuning.timer import Kind
from layerbench.models.inputs.tables import DECIMAL_MARKS, SEPARATORS

MAX_SIZE = 1 << 24
TRANSFERS = ("none", "pageable", "pinned")
T = TypeVar("T")


def one_of(default: str, *choices: str) -> str:
    """A key that takes one of `choices`, among which is the default."""
    return field(default=default, metadata={"choices": choices})


def within(default: T, low: float, high: float) -> T:
    """A number from `low` to `high`, both included."""
    return field(default=default, metadata={"range": (low, high)})


def seldom(default: str, *choices: str) -> str:
    """As `one_of`, for an option that a variant's name leaves out at its default."""
    return field(default=default, metadata={"choices": choices, "seldom": True})


def flag(default: T, variable: str, **metadata: Any) -> T:
    """An option that the environment's `variable` sets, unless the command line or a sweep does.

    A number also takes its `range`, and the `word` that stands for it in a variant's name.
    """
    return field(default=default, metadata={"variable": variable, **metadata})


def same_as(key: str) -> int:
    """A default that follows another key of the same group."""
    return cast(int, f"${{.{key}}}")


def followed_key(default: object) -> str | None:
    """The key that a `same_as` default follows. None for any other default."""
    return default[3:-1] if isinstance(default, str) and default.startswith("${.") else None


@dataclass
class RnnSchema:
    """`lengths` is full, random, or a list with a length for each sequence of the batch."""

    cell: str = one_of("lstm", *get_args(Cell))
    seq_length: int = within(64, 1, MAX_SIZE)
    batch_size: int = within(16, 1, MAX_SIZE)
    hidden_size: int = within(128, 1, MAX_SIZE)
    input_size: int = within(same_as("hidden_size"), 1, MAX_SIZE)
    num_layers: int = within(1, 1, 1024)
    bidirectional: bool = False
    bias: str = one_of("double", *get_args(Bias))
    skip_input: bool = False
    dropout: float = within(0.0, 0, 0.99)
    lengths: Any = "full"
    states: bool = False
    reset_rate: float = within(0.0, 0, 1)
    mask_rate: float = within(0.0, 0, 0.99)


@dataclass
class ConvSchema:
    """`kernel_size`, `stride`, `padding` and `dilation` are one number or [down, across]."""

    batch_size: int = within(16, 1, MAX_SIZE)
    height: int = within(32, 1, MAX_SIZE)
    width: int = within(same_as("height"), 1, MAX_SIZE)
    channels: int = within(32, 1, MAX_SIZE)
    filters: int = within(64, 1, MAX_SIZE)
    kernel_size: Any = 3
    stride: Any = 1
    padding: Any = 0
    dilation: Any = 1
    groups: int = within(1, 1, MAX_SIZE)
    bias: bool = True


@dataclass
class DenseSchema:
    batch_size: int = within(64, 1, MAX_SIZE)
    input_size: int = within(512, 1, MAX_SIZE)
    units: int = within(512, 1, MAX_SIZE)
    bias: bool = True


@dataclass
class MatMulSchema:
    m: int = within(512, 1, MAX_SIZE)
    n: int = within(512, 1, MAX_SIZE)
    k: int = within(512, 1, MAX_SIZE)
    transpose_a: bool = False
    transpose_b: bool = False


@dataclass
class MnistCnnSchema:
    batch_size: int = within(32, 1, MAX_SIZE)


@dataclass
class BlurMlpSchema:
    batch_size: int = within(32, 1, MAX_SIZE)


@dataclass
class ResNet18Schema:
    batch_size: int = within(32, 1, MAX_SIZE)
    height: int = within(224, 1, MAX_SIZE)


@dataclass
class ResNet50Schema:
    batch_size: int = within(32, 1, MAX_SIZE)
    height: int = within(224, 1, MAX_SIZE)


@dataclass
class UnetSchema:
    batch_size: int = within(4, 1, MAX_SIZE)
    height: int = within(256, 1, MAX_SIZE)


@dataclass
class FileSchema:
    """The sizes are for what the file leaves free. `architecture` and `layer_names` are filled in from the file."""

    path: str | None = None
    weights: str | None = None
    batch_size: int = within(32, 1, MAX_SIZE)
    seq_length: int | None = within(None, 1, MAX_SIZE)
    height: int | None = within(None, 1, MAX_SIZE)
    width: int | None = within(None, 1, MAX_SIZE)
    input_size: int | None = within(None, 1, MAX_SIZE)
    architecture: str | None = None
    layer_names: Any = None


WORKLOADS: dict[str, type] = {
    "rnn": RnnSchema,
    "conv": ConvSchema,
    "dense": DenseSchema,
    "matmul": MatMulSchema,
    "mnist_cnn": MnistCnnSchema,
    "blur_mlp": BlurMlpSchema,
    "resnet18": ResNet18Schema,
    "resnet50": ResNet50Schema,
    "unet": UnetSchema,
    "file": FileSchema,
}
"""Each needs a class of its own, by which a config's workload is recognised."""


@dataclass
class ImplSchema:
    """`frameworks` maps each device that the implementation runs on to the module that its workers import.

    `python` is the interpreter that they run under, where that is not this one.
    """

    _target_: str = MISSING
    frameworks: dict[str, str] = field(default_factory=dict)
    python: str | None = None


@dataclass
class CudnnSchema(ImplSchema):
    algo: str = one_of("standard", "standard", "persist_static", "persist_dynamic", "persist_small_h", "best")
    stepwise: bool = False
    workspace_limit_mb: int = flag(4096, "FLAGS_conv_workspace_size_limit", range=(0, MAX_SIZE), word="workspace{}mb")
    exhaustive_search: bool = flag(False, "FLAGS_cudnn_exhaustive_search")
    deterministic: bool = flag(False, "FLAGS_cudnn_deterministic")
    batchnorm_spatial_persistent: bool = flag(False, "FLAGS_cudnn_batchnorm_spatial_persistent")
    transfers: str = seldom("none", *TRANSFERS)
    graph: bool = False


@dataclass
class CudaSchema(ImplSchema):
    kernel: str = seldom("best", "best", "naive", "tiled", "tensor_core")
    fuse: bool = True
    transfers: str = seldom("none", *TRANSFERS)
    graph: bool = False
    clusters: bool = True


@dataclass
class AutoSchema(ImplSchema):
    graph: bool = True


@dataclass
class ScanSchema(ImplSchema):
    fusion: str = one_of("full", "none", "gates", "sequence", "full")
    graph: bool = False


@dataclass
class TensorFlowSchema(ImplSchema):
    xla: bool = False


@dataclass
class JaxSchema(ImplSchema):
    unroll: int = within(1, 1, 1024)
    graph: bool = False


@dataclass
class TorchSchema(ImplSchema):
    compile: bool = False
    graph: bool = False


@dataclass
class OnnxRuntimeSchema(ImplSchema):
    graph: bool = False


@dataclass
class SweepSchema:
    """Every row is crossed with the axes and with the implementations. docs/sweeps.md has examples.

    `path` is a CSV of more rows. `columns` gives a key's column where the names differ, `words` a key's value for a
    word in its column, and `ignore` the columns that are not keys. `header`, `separator` and `decimal` say how
    the CSV is written, where the file leaves that open.
    """

    description: str = ""
    axes: dict[str, Any] = field(default_factory=dict)
    rows: list[Any] = field(default_factory=list)
    impls: list[Any] = field(default_factory=list)
    path: str | None = None
    columns: dict[str, Any] = field(default_factory=dict)
    words: dict[str, Any] = field(default_factory=dict)
    ignore: list[str] = field(default_factory=list)
    header: bool | None = None
    separator: str = one_of("auto", "auto", *SEPARATORS)
    decimal: str = one_of("auto", "auto", *DECIMAL_MARKS)


@dataclass
class TimingSchema:
    kind: str = one_of("latency", *get_args(Kind))
    processes: int = within(3, 1, 100)
    timeout_s: float = within(300.0, 0.001, 86400)
    budget_s: float = within(0.5, 0.001, 3600)
    steps: int | None = within(None, 1, 1_000_000)
    cold_cache: bool = False
    trace: bool = True
    profile: str = one_of("winner", "winner", "all", "none")


@dataclass
class RunSchema:
    workload: Any = MISSING
    impl: Any = MISSING
    sweep: SweepSchema = field(default_factory=SweepSchema)
    dtype: str = one_of("fp32", *get_args(DType))
    mode: str = one_of("forward", *get_args(Mode))
    device: str = one_of("auto", "auto", "cpu", "gpu")
    seed: int = within(0, 0, 2**31 - 1)
    timing: TimingSchema = field(default_factory=TimingSchema)
    out: str | None = None
    resume: bool = False
    shard: int = within(0, 0, 9999)
    shards: int = within(1, 1, 10000)
    in_process: bool = False


def register() -> None:
    schemas: dict[str, type] = {
        "run": RunSchema,
        **WORKLOADS,
        "cudnn": CudnnSchema,
        "cuda": CudaSchema,
        "auto": AutoSchema,
        "scan": ScanSchema,
        "tensorflow": TensorFlowSchema,
        "jax": JaxSchema,
        "torch": TorchSchema,
        "keras": ImplSchema,
        "onnxruntime": OnnxRuntimeSchema,
        "numpy": ImplSchema,
    }
    for name, schema in schemas.items():
        ConfigStore.instance().store(group="layerbench_schema", name=name, node=schema)
