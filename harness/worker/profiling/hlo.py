"""XLA's events name its instructions. The text of the compiled program says which op and scope each came from."""

import os
import re
from collections import defaultdict
from collections.abc import Iterable, Iterator
from pathlib import Path
from typing import NamedTuple

from layerbench.harness.worker.profiling.events import NO_MODULE, NO_OP, Event, Sample, nested
from layerbench.impls.scopes import layer_indices, layer_scope

ON_GPU = {"kernel_details", "memcpy_details", "memset_details"}
"""An event has one of these arguments if it is the GPU's own."""
COMPUTATION = re.compile(r"(?:ENTRY )?%?([\w.-]+) .*\{$")
INSTRUCTION = re.compile(r"\s+(?:ROOT )?%?([\w.-]+) = .*? ([a-z][\w-]*)\(")
SHARED = ("constant", "broadcast", "parameter", "iota")
"""XLA merges equal ones from all over the program, so their metadata does not say where a fusion came from."""
PRODUCTS = {"dot": 'target="__cublas', "convolution": 'target="__cudnn$conv'}
"""Their opcodes, each with how a call of its library is marked."""
CONTROL_FLOW = re.compile(r"while|body|cond|scan|branch_\d+_fun|closed_call|checkpoint|rematted_computation|")


class Origin(NamedTuple):
    module: str = NO_MODULE
    op: str = NO_OP


def _origin(path: str) -> Origin:
    """A path is like `jit(f)/transpose(jvp(Net))/Dense_0/jit(relu)/max`: transformations and scopes, then an op."""
    *scopes, op = re.sub(r"\w+\(|\)", "", re.sub(r"p?jit\([^()]*\)", "", path)).split("/")
    return Origin("/".join(scope for scope in scopes if not CONTROL_FLOW.fullmatch(scope)) or NO_MODULE, op or NO_OP)


def origins(text: str) -> dict[str, Origin]:
    """By instruction. A fusion counts as its product, or else as its last op and the first of our layers in it."""
    found, computation = {}, ""
    paths, products = defaultdict[str, list[str]](list), dict[str, Origin]()
    for line in text.splitlines():
        if header := COMPUTATION.match(line):
            computation = header[1]
        elif instruction := INSTRUCTION.match(line):
            name, opcode = instruction.groups()
            # A computation comes before those that call it.
            called = "".join(re.findall(r"calls=%?([\w.-]+)", line)[:1])
            own = [*paths[called], *re.findall(r'op_name="([^";]*)', line)]
            if opcode not in SHARED:
                paths[computation] += own
            module, op = _origin(own[-1]) if own else Origin()
            if indices := layer_indices(" ".join(own)):
                module = layer_scope(min(indices))
            # By the opcode, since a product that absorbs a transposition takes its metadata.
            kinds = (kind for kind, library in PRODUCTS.items() if kind == opcode or library in line)
            if product := next((Origin(module, kind) for kind in kinds), products.get(called)):
                # A product that the compiler has rewritten may have lost its metadata.
                products[computation] = product = Origin(module, product.op) if product.module == NO_MODULE else product
            found[name] = product or Origin(module, op)
    return found


class Programs:
    """Has XLA write what it compiles to `folder`, so this is made before anything is compiled."""

    def __init__(self, on_gpu: bool, folder: Path) -> None:
        self._on_gpu, self._folder = on_gpu, folder / "hlo"
        flags = [os.environ.get("XLA_FLAGS", ""), f"--xla_dump_to='{self._folder}'", "--xla_dump_hlo_as_text"]
        # The kernels are the same, but those of a CUDA graph would all be credited to one instruction.
        os.environ["XLA_FLAGS"] = " ".join([*flags, *["--xla_gpu_enable_command_buffer="] * on_gpu]).strip()

    def samples(self, events: Iterable[Event]) -> Iterator[Sample]:
        known: dict[tuple[str, str], Origin] = {}
        for path in sorted(self._folder.glob("*after_optimizations.txt")):
            text = path.read_text(errors="replace")
            program = text.removeprefix("HloModule ").partition(",")[0]
            known |= {(program, name): origin for name, origin in origins(text).items()}
        marks = ON_GPU if self._on_gpu else {"hlo_op"}
        for span in nested(event for event in events if marks & event.get("args", {}).keys()):
            module, op = known.get((span.args.get("hlo_module", ""), span.args.get("hlo_op", "")), Origin())
            us = span.event["dur"] if self._on_gpu else span.own_us
            yield Sample("module", module, span.start, us, 1)
            yield Sample("op", op, span.start, us, 1)
            # An instruction's number changes with any change to the program.
            yield Sample("kernel", re.sub(r"(\.\d+|\.clone)+$", "", span.name), span.start, us, 1)
