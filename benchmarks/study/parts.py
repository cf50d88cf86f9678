"""The study's parts, in the order in which they are measured: those that judge published results come first."""

from dataclasses import dataclass, field, replace
from pathlib import Path
from typing import Literal

from layerbench.harness.config.expand import expand
from layerbench.harness.errors import UsageError
from layerbench.harness.records.case import Case, override_text
from layerbench.impls.base import Device
from layerbench.reports.analysis.contests import grouped

Figure = Literal["time", "memory"]
FIGURES: tuple[Figure, ...] = ("time", "memory")
Contests = dict[str, list[Case]]
JAX_SHARED_GPU = "JAX chose its kernels while other shards were at work, which may have cost it."
ONLY_CUDNN = "It compares cuDNN only with itself."
BUDGET = "timing.budget_s=0.15"
"""Times vary more between processes than within one, so a process samples briefly. A part may set its own."""


@dataclass(frozen=True)
class StudyPart:
    """Its cases are those of its `commands`, which are arguments of `layerbench run`: by default, sweep=study_NAME.

    A part is measured `alone`, by one shard, if sharing the GPU would change a figure that it reports. `scored` names
    the figures in which every rival is at its best, so that wins and losses may be counted, and `why_unscored` says
    why the others are not. `chart` is a word in the name of the chart for the index, and `baseline` the report's, if
    not the usual one. `pace_s` guesses the seconds that a timed process adds, with its share of the references,
    autotuning and compiling, on an H100 with 16 cores and 24 shards.
    """

    name: str
    title: str
    story: str
    commands: tuple[str, ...] = ()
    pace_s: float = field(kw_only=True)
    processes: int = 3
    alone: bool = False
    scored: tuple[Figure, ...] = ()
    why_unscored: str = ""
    chart: str = "speedup"
    baseline: str | None = None
    device: Device = "gpu"
    deepbench: str = ""

    def contests(self, shapes: Path | None = None) -> Contests:
        """`shapes` is the CSV of a part that has a `deepbench` list."""
        table = [f"sweep.path={override_text(str(shapes))}"] if shapes else []
        cases: list[Case] = []
        for command in self.commands or [f"sweep=study_{self.name}"]:
            budget = [] if "timing.budget_s" in command else [BUDGET]
            overrides = [*command.split(), *table, *budget, f"timing.processes={self.processes}"]
            cases += expand(overrides, [str(Path(__file__).parent)], for_gpu=True).cases
        if invalid := next(filter(None, (case.invalid for case in cases)), None):
            raise UsageError(f"The part {self.name} has an invalid case: {invalid}")
        # The sweeps' folder is needed no further, and a record would keep its path.
        return grouped((replace(case, config_dirs=()) for case in cases), lambda case: case.contest)


PARTS = (
    StudyPart(
        "gru_table",
        "The GRU table",
        "Compile seconds and samples a second over 500 batches of a large GRU in fp32, with every kernel launched "
        "from the host. Our own RNN kernels are in the kernel grid, and not here.",
        processes=2,
        pace_s=8,
        alone=True,
        why_unscored="It repeats an old study, without our kernels, CUDA graphs or cuDNN's persistent algorithms.",
        chart="samples",
    ),
    StudyPart(
        "gemm_fusion",
        "The fusion ladder",
        "What each level of fusion is worth to the same GRU run step by step, with and without a CUDA graph.",
        pace_s=0.7,
        why_unscored="It runs neither our kernels nor a framework.",
        chart="fusion",
        baseline="scan gates+graph",
    ),
    StudyPart(
        "persistent",
        "cuDNN's persistent algorithms",
        "cuDNN's four algorithms on an LSTM by hidden size, up to where the persistent ones stop fitting.",
        commands=("sweep=persistent",),
        pace_s=0.7,
        why_unscored=ONLY_CUDNN,
        chart="algorithm",
    ),
    StudyPart(
        "seq_length",
        "Speedup by sequence length",
        f"An LSTM and a GRU from 16 to 1,024 steps, forward and backward in fp16. {JAX_SHARED_GPU}",
        processes=2,
        pace_s=1.6,
        scored=("time", "memory"),
    ),
    StudyPart(
        "hidden_size",
        "Speedup by hidden size",
        f"An LSTM and a GRU from hidden size 64 to 1,024, forward and backward in fp16. {JAX_SHARED_GPU}",
        processes=2,
        pace_s=1.6,
        scored=("time", "memory"),
    ),
    StudyPart(
        "networks",
        "The two networks",
        "Training mnist_cnn and running blur_mlp in tf32, each at a small and a large batch.",
        commands=("sweep=networks",),
        pace_s=3.3,
        # JAX chooses its convolutions by timing them, and does not wait for the GPU's lock.
        alone=True,
        scored=("time", "memory"),
    ),
    StudyPart(
        "resnets",
        "ResNets and U-Net",
        "ResNet-18, ResNet-50 and U-Net in fp16: inference at a small and a large batch, and training at the large.",
        commands=("sweep=resnets",),
        processes=2,
        pace_s=40.0,
        alone=True,
        scored=("time", "memory"),
    ),
    StudyPart(
        "memory",
        "Memory by hidden size",
        "The memory that a training step of an LSTM takes, in tf32. Nothing here is replayed from a CUDA graph.",
        processes=2,
        pace_s=2.5,
        alone=True,
        scored=("memory",),
        why_unscored="Without CUDA graphs, the rivals are not at their fastest.",
        chart="peak-memory",
    ),
    StudyPart(
        "conv_flags",
        "The convolution flags",
        "A convolution's time against cuDNN's workspace limit, and what each flag costs.",
        commands=("sweep=conv_flags",),
        pace_s=2.3,
        alone=True,
        why_unscored=ONLY_CUDNN,
        chart="workspace",
    ),
    StudyPart(
        "cpu_vs_gpu",
        "CPU against GPU",
        "The GPU's speedup over NumPy by size, with and without transfers. NumPy's products call its BLAS, but its "
        "convolution copies out every window first, which a tuned CPU library would not.",
        commands=("sweep=cpu_vs_gpu",),
        pace_s=1.1,
        alone=True,
        why_unscored="It compares two devices, with neither our kernels nor a framework.",
    ),
    StudyPart(
        "kernels",
        "The kernel grid",
        "auto against the best of cuDNN on 13 shapes, in four types and two modes. "
        "Our kernels were tuned on these shapes.",
        commands=(
            "sweep=study_kernels",
            # For its memory, which is less than that of the persistent algorithms.
            "sweep=kernels impl=cudnn impl.algo=standard mode=forward_backward",
        ),
        processes=2,
        pace_s=0.9,
        scored=("time", "memory"),
        baseline="cudnn",
    ),
    StudyPart(
        "random_shapes",
        "Shapes that were not tuned for",
        "auto against the best of cuDNN on ten RNNs that were drawn at random, in fp16 and bf16 and in two modes.",
        commands=("sweep=random_shapes",),
        processes=2,
        pace_s=0.9,
        scored=("time", "memory"),
        baseline="cudnn",
    ),
    StudyPart(
        "real_rnns",
        "RNNs from public projects",
        "auto against the best of cuDNN on 16 RNNs from speech, forecasting and reinforcement learning, in tf32 and "
        "fp16. Our kernels were tuned on these shapes too.",
        commands=("sweep=real_rnns",),
        processes=2,
        pace_s=0.9,
        scored=("time", "memory"),
        baseline="cudnn",
    ),
    StudyPart(
        "deepbench_rnn",
        "DeepBench's RNNs",
        "The forward pass of each RNN in DeepBench's training list, in fp16 and with no input projection. "
        "Our kernels keep the recurrent matrix on the chip, so they refuse the largest layers.",
        pace_s=0.8,
        scored=("time", "memory"),
        baseline="cudnn",
        deepbench="rnn",
    ),
    StudyPart(
        "deepbench_conv",
        "DeepBench's convolutions",
        "The forward pass of each convolution in DeepBench's training list, in fp16.",
        pace_s=0.6,
        scored=("time", "memory"),
        deepbench="conv",
    ),
    StudyPart(
        "tensorflow_gpu",
        "Against TensorFlow on a GPU",
        "A training step's time and memory, by sequence length and by hidden size, in fp32.",
        pace_s=4,
        alone=True,
        scored=("time", "memory"),
    ),
    StudyPart(
        "tensorflow_cpu",
        "Against TensorFlow on a CPU",
        "Time and memory in inference and training, in fp32. Memory on a CPU includes the library pages that a step "
        "touches, which are most of it at small sizes.",
        commands=("sweep=study_tensorflow_cpu timing.budget_s=0.5",),
        # Times on a CPU differ so much between processes that three would leave most contests tied.
        processes=9,
        pace_s=1,
        alone=True,
        scored=("time", "memory"),
        device="cpu",
    ),
)
