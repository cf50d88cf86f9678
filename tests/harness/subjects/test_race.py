"""`layerbench.race` as a user calls it: from a test, from a notebook, and with bad arguments."""

import copy
import json
import threading
import time
from dataclasses import replace
from importlib.util import find_spec

import numpy as np
import pytest

import layerbench
from layerbench.harness.subjects.runner import Subject
from layerbench.harness.worker import measure
from support.users_code import QUICKLY, cases_of

X = np.random.default_rng(0).normal(size=(4, 8)).astype(np.float32)


def test_a_model_is_raced_and_left_as_it_was(tmp_path):
    torch = pytest.importorskip("torch")
    nn = torch.nn

    @torch.library.custom_op("layerbench_tests::twice", mutates_args=())
    def twice(x: torch.Tensor) -> torch.Tensor:
        return 2 * x

    twice.register_fake(torch.empty_like)
    twice.register_autograd(lambda _, gradient: twice(gradient))

    class Net(nn.Sequential):
        def forward(self, x, scale):
            return scale * torch.ops.layerbench_tests.twice(super().forward(x))

    model, x = Net(nn.Conv2d(2, 4, 3), nn.BatchNorm2d(4), nn.Dropout(0.5)), torch.randn(3, 2, 6, 6)
    before, random_state = copy.deepcopy(model.state_dict()), torch.get_rng_state()
    options = {"mode": "forward_backward", "variants": ["channels_last", "graph"], "out": tmp_path / "run"}
    result = layerbench.race(model, x, kwargs={"scale": 3}, **options, **QUICKLY)
    assert list(result.table.status) == ["ok", "unsupported"] and result.winner == "torch channels_last", result
    assert 0 < result.table.stock_error[0] < 1e-4 and f"{result.table.stock_error[0]:.1e}" in str(result)
    assert "dropout off" in result.table.notes[0] and torch.equal(torch.get_rng_state(), random_state)

    names = {"model": copy.deepcopy(model), "args": (x,), "kwargs": {"scale": 3}}
    exec(result.code, names)
    outputs = []
    for call in (copy.deepcopy(model), result.best, names["fast"]):
        torch.manual_seed(0)
        outputs.append(call(x, scale=3))
        outputs[-1].sum().backward()
    # Dropout's mask follows the layout in memory.
    for output in outputs[1:]:
        both = (output != 0) & (outputs[0] != 0)
        assert both.any()
        torch.testing.assert_close(output[both], outputs[0][both])
    torch.testing.assert_close(model.state_dict(), before, rtol=0, atol=0)
    assert model[0].weight.is_contiguous() and model[2].p == 0.5
    assert all(parameter.grad is None for parameter in model.parameters())
    assert "memory_format=torch.channels_last" in (tmp_path / "run/report.html").read_text()


def test_the_time_that_a_subject_takes_to_import_is_not_counted_as_compiling(tmp_path, monkeypatch):
    clock, passed = time.perf_counter, []
    monkeypatch.setattr(time, "perf_counter", lambda: clock() + sum(passed))
    monkeypatch.setattr(time, "spend", passed.append, raising=False)

    class Slow:
        def __init__(self):
            self.scale = 2

        def __setstate__(self, state):
            time.spend(10_000)
            vars(self).update(state)

        def __call__(self, x):
            time.spend(1000)
            return self.scale * x

    (case,) = cases_of(tmp_path, {"slow": Slow()}, X)
    work = case.work()
    _, compile_s = measure._compile(Subject(case.variant), work.problem, work.test_data(0, np))
    assert 1000 <= compile_s < 2000


def test_a_row_is_not_called_compiled_if_nothing_was():
    torch = pytest.importorskip("torch")

    class Tagger(torch.nn.Module):
        def __init__(self):
            super().__init__()
            self.rnn = torch.nn.GRU(4, 4)

        def forward(self, x):
            return self.rnn(x)[0] + x

    (row,) = layerbench.race(Tagger(), torch.ones(3, 2, 4), variants="compile", **QUICKLY).table.itertuples()
    assert row.status == "unsupported" and "compiled nothing" in row.reason and "RNN" in row.reason


def test_a_compiled_winner_matches_the_model():
    torch = pytest.importorskip("torch")
    model, x = torch.nn.Linear(8, 4).eval(), torch.from_numpy(X)
    result = layerbench.race(model, x, variants="compile", **QUICKLY)
    assert result.winner == "torch compile" and "torch.compile(model)" in result.code, result
    assert "broke the graph" not in result.table.notes[0]
    torch.testing.assert_close(result.best(-x), model(-x))


def test_pytorchs_settings_are_left_as_they_were_even_in_process():
    torch = pytest.importorskip("torch")
    result = layerbench.race(torch.tanh, torch.from_numpy(X), variants="eager", in_process=True, **QUICKLY)
    assert result.winner and torch.is_grad_enabled() and torch.get_default_dtype() == torch.float32


def test_with_nothing_verified_there_is_no_winner_and_the_reason_is_shown():
    result = layerbench.race({"<b>": lambda x: np.random.default_rng().normal(size=x.shape)}, X, **QUICKLY)
    assert result.winner is None and list(result.table.status) == ["unsupported"]
    assert "other results at each call" in str(result) and "<b>" not in result._repr_html_()
    with pytest.raises(layerbench.UsageError, match="no winner"):
        _ = result.best


def test_a_lone_subject_gets_the_variants_that_apply_to_it(tmp_path):
    torch = pytest.importorskip("torch")
    cases = cases_of(tmp_path, torch.nn.Conv2d(1, 1, 1), torch.ones(1, 1, 2, 2))
    own = ["eager", "compile", "channels_last", "channels_last+compile"]
    assert [case.variant for case in cases] == own + ["onnxruntime"] * bool(find_spec("onnxruntime"))


def test_on_a_gpu_any_rnn_gets_our_kernels_and_the_row_is_refused_if_they_do_not_run(tmp_path):
    torch = pytest.importorskip("torch")
    cases = cases_of(tmp_path, torch.nn.RNN(8, 8).eval(), torch.from_numpy(X), keys=["device=gpu"])
    ours = [case for case in cases if "accelerate" in case.variant]
    assert [case.variant for case in ours] == ["accelerate", "accelerate+graph", "accelerate+compile"]
    assert not any(case.source.recipe.refusal() for case in ours)
    problem = ours[0].work().problem
    with torch.no_grad(), pytest.raises(layerbench.Unsupported, match="left every RNN to PyTorch"):
        Subject("accelerate").prepare(replace(problem, recipe=replace(problem.recipe, device="cpu"))).notes()


@pytest.mark.parametrize(
    ("arguments", "options", "message"),
    [
        (("model.pt", X), {}, "@layerbench.workload"),
        (("resnet", X), {}, "Give a model, a function or a file"),
        ((X, np.sin), {}, "cannot be called"),
        (({}, X), {}, "Give 1 to 100"),
        (({1: np.sin}, X), {}, "needs a name"),
        ((np.sin,), {}, "No input is an array"),
        ((np.sin, np.array(["a"])), {}, "Give arrays of numbers"),
        ((np.sin, X, threading.Lock()), {}, "inputs cannot be sent"),
        ((threading.Lock().acquire, X), {}, "cannot be sent to a worker"),
        ((np.sin, X), {"kwargs": X}, "Give a dict"),
        ((np.sin, X), {"reference": X}, "reference is a ndarray"),
        (({"sin": np.sin}, X), {"reference": "sin"}, "Give that rival itself"),
        ((np.poly1d, X), {}, "Give an instance"),
        ((np.sin, X), {"variants": "compile"}, "not a variant"),
        ((np.sin, X), {"mode": "train_step"}, "Use mode=forward_backward"),
        ((np.sin, X), {"mode": ["forward", "forward_backward"]}, "one mode"),
        ((np.sin, X), {"dtype": "half"}, "fp16"),
        ((np.sin, X), {"dtype": np.float16}, "fp16"),
        ((np.sin, X), {"impl": "cudnn"}, "does not apply"),
        ((np.sin, X), {"mask": X}, "kwargs="),
        ((np.sin, X), {"use_cache": False}, "kwargs="),
        ((np.sin, X), {"processes": 1}, "Did you mean timing.processes"),
        (("model.onnx",), {"batch_size": 8}, "workload="),
    ],
)
def test_a_bad_argument_gets_an_error_that_says_what_to_do(arguments, options, message):
    with pytest.raises(layerbench.UsageError, match=message):
        layerbench.race(*arguments, **options)


def test_a_notebook_races_its_own_class_and_lambda_and_draws_the_result(tmp_path):
    nbclient, nbformat = pytest.importorskip("nbclient"), pytest.importorskip("nbformat")
    cells = [
        "import layerbench, numpy as np\nclass Square:\n    def __call__(self, x):\n        return x * x",
        "rivals = {'class': Square(), 'lambda': lambda x: x**2, 'faulty': lambda x: abs(x)}",
        f"result = layerbench.race(rivals, np.random.default_rng(0).normal(size=99), **{QUICKLY})",
        "result",
    ]
    notebook = nbformat.v4.new_notebook(cells=list(map(nbformat.v4.new_code_cell, cells)))
    client = nbclient.NotebookClient(notebook, resources={"metadata": {"path": tmp_path}})
    shown, process = [], client.process_message
    client.process_message = lambda message, *rest: shown.append(message["content"]) or process(message, *rest)
    client.execute()
    assert "2/3" in json.dumps(shown, default=str)
    (output,) = notebook.cells[-1].outputs
    assert output.data["text/html"].count("<div") == 2 and "faulty is wrong" in output.data["text/html"]
    assert not any("ipywidgets" in str(one) for one in notebook.cells[2].outputs)
