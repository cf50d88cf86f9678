"""What follows from the registry of layers, and that every implementation keeps up with it."""

import subprocess
import sys
from dataclasses import is_dataclass
from inspect import isabstract

import pytest

import layerbench
from layerbench.harness.records.architecture import read_architecture, write_architecture
from layerbench.impls.advice import KERAS_NAMES
from layerbench.impls.base import Problem, Unsupported
from layerbench.impls.layers import LAYERS, RNN, Conv, ConvTranspose, Dense, Layer
from layerbench.impls.notes import as_note
from support.branched import BRANCHED
from support.isolated import run_steps
from support.networks import NETWORKS, SEQUENCES, Unwritten, net
from support.subjects import every_layer_subject

TESTED = {type(layer).__name__: layer for network in (NETWORKS | BRANCHED).values() for layer in network.layers}


def descendants(kind):
    return [one for child in kind.__subclasses__() for one in (child, *descendants(child))]


def test_every_layer_that_is_described_is_registered():
    ours = [kind for kind in descendants(Layer) if kind.__module__.startswith("layerbench.")]
    described = {kind for kind in ours if is_dataclass(kind) and not isabstract(kind)}
    assert described - {Conv, ConvTranspose} == set(LAYERS.values())


def test_the_parity_tests_give_every_registered_layer_to_every_implementation():
    assert TESTED.keys() == LAYERS.keys(), "Add a network with the layer to support/networks.py."


@pytest.mark.parametrize("name", LAYERS)
def test_a_registered_layer_is_public_and_an_architecture_can_hold_it(name):
    assert name in layerbench.__all__ and name in dir(layerbench) and getattr(layerbench, name) is LAYERS[name]
    assert name not in KERAS_NAMES
    assert read_architecture(write_architecture((3,), [TESTED[name]])) == ((3,), (TESTED[name],), None)


def test_the_registry_is_not_loaded_until_a_layer_is_asked_for():
    program = "import sys; from layerbench import cli; assert 'layerbench.impls.layers' not in sys.modules"
    subprocess.run([sys.executable, "-c", f"{program}; from layerbench import *; Dense, Model"], check=True)


@every_layer_subject
def test_a_layer_with_no_formula_is_unsupported_by_name(subject):
    # The scan refuses a network that has no RNN, and torch.compile one that has.
    last = Dense(8) if subject.options.get("compile") else RNN("gru", 8)
    problem = Problem(net(SEQUENCES, Unwritten(), last), device=subject.device)
    with pytest.raises(Unsupported, match="has no Unwritten layer") as raised:
        subject.call(run_steps, problem, {}, {})
    assert as_note(raised.value).code == "layer"
