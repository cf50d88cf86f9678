"""Which kernels a shape gets on an H100. The real cost model plans, and nothing is compiled or run."""

import random
from collections import defaultdict
from types import SimpleNamespace

import pytest

pytest.importorskip("cupy")

from layerbench.impls.base import Unsupported
from layerbench.impls.cuda.chip import Chip
from layerbench.impls.cuda.rnn.estimator import Estimator
from layerbench.impls.cuda.rnn.tiling import Limits
from layerbench.impls.failures import CandidateLeftOut
from layerbench.impls.layers import RNN
from layerbench.models.dropins import choice
from support.emulated_device import EmulatedDevice

H100 = Estimator(Limits({1: 132, 2: 66, 4: 30, 8: 15, 16: 7}, 227 << 10, True), Chip(132, 227 << 10, True))
LSTM = RNN("lstm", 256)


class Planning(EmulatedDevice):
    failure = None

    def __init__(self, dtype="fp16"):
        super().__init__(dtype)
        self.compiled = []
        self.backend.compile = lambda source, defines: self.compiled.append(defines)
        self.backend.module = lambda *_: defaultdict(lambda: SimpleNamespace(allow=lambda options: None))

    def estimator(self):
        return H100

    def check(self, problem, make_op, test_data):
        self.checks.append(problem)
        return self.failure


@pytest.fixture
def device(monkeypatch, tmp_path):
    monkeypatch.setenv("LAYERBENCH_CACHE", str(tmp_path))
    monkeypatch.setattr(choice, "make_test_data", lambda problem: None)
    return Planning()


def test_hundreds_of_sizes_share_a_few_kernels_and_a_later_process_verifies_none(device):
    draw = random.Random(0).randint
    shapes = [(draw(20, 200), draw(24, 300), 48) for _ in range(300)]
    runners = [choice.find_runner(device, LSTM, shape, False, rivalled=True) for shape in shapes]
    assert [runner.setting.input_shape[1] for runner in runners] == [batch for _, batch, _ in shapes]
    assert 1 <= len(device.compiled) == len(device.checks) <= 3
    later = Planning()
    assert [choice.find_runner(later, LSTM, shape, False).notes() for shape in shapes] == [
        one.notes() for one in runners
    ]
    assert not later.checks


def test_a_large_problem_is_verified_on_a_small_one_and_tried_at_its_largest_launch(device):
    choice.find_runner(device, RNN("lstm", 1024, num_layers=5), (1666, 4096, 1024), False)
    verified, tried = (problem.network for problem in device.checks)
    assert verified.input_shape[0] == 10 and verified.input_shape[1] < 100 and verified.layers[0].num_layers == 2
    assert tried.input_shape[1] > verified.input_shape[1]


def test_a_later_kernel_that_is_wrong_gives_way_to_the_first(device):
    first = choice.find_runner(device, LSTM, (5, 1, 48), False)
    device.failure = "y is off"
    with pytest.warns(CandidateLeftOut, match="batch of 900.*y is off"):
        assert choice.find_runner(device, LSTM, (5, 900, 48), False).notes() == first.notes()


def test_a_large_batch_of_a_large_layer_is_left_to_a_caller_that_has_cudnn(device):
    arguments = (device, RNN("relu", 2560), (50, 128, 2560), False)
    for _ in range(2):
        with pytest.raises(Unsupported, match="expects cuDNN to be faster"):
            choice.find_runner(*arguments, rivalled=True)
    assert not device.compiled and choice.find_runner(*arguments).path == "cuda"


@pytest.mark.usefixtures("device")
def test_a_large_layer_in_tf32_that_was_measured_to_win_stays_on_our_kernels():
    assert choice.find_runner(Planning("tf32"), RNN("lstm", 1024), (250, 100, 100), True, rivalled=True).path == "cuda"


def large_batch_widths(runner):
    return [int(note.split()[3]) for note in runner.notes() if "large-batch" in note]


@pytest.mark.parametrize(
    ("layer", "shape", "widths"),
    [
        (RNN("lstm", 192, bidirectional=True), (62, 1503, 192), [192]),
        (LSTM, (24, 1024, 48), [48]),
        (RNN("lstm", 1024), (250, 100, 100), [104]),
        (RNN("lstm", 128), (365, 256, 31), []),
        (RNN("lstm", 128), (64, 512, 128), []),
    ],
)
def test_the_large_batch_kernel_is_chosen_where_it_was_measured_to_win(device, layer, shape, widths):
    assert large_batch_widths(choice.find_runner(device, layer, shape, True)) == widths


def test_the_large_batch_kernel_is_verified_for_each_width_of_a_stack_and_left_for_a_small_batch(device):
    stack = RNN("lstm", 256, num_layers=3)
    assert large_batch_widths(choice.find_runner(device, stack, (24, 1024, 48), False)) == [48, 256]
    assert {defines["INPUTS"] for defines in device.compiled} == {48, 256}
    assert device.checks[0].network.layers[0].num_layers == 2
    assert not large_batch_widths(choice.find_runner(device, stack, (24, 8, 48), False))


def test_the_large_batch_kernel_is_not_chosen_if_one_layers_input_weights_do_not_fit(device):
    layer, shape = RNN("lstm", 1024, num_layers=2), (250, 100, 104)
    assert not large_batch_widths(choice.find_runner(device, layer, shape, True))


def test_weights_that_do_not_fit_are_refused(device):
    with pytest.raises(Unsupported, match="hidden size 5000 in fp16 do not fit"):
        choice.find_runner(device, RNN("lstm", 5000), (5, 2, 8), False)
