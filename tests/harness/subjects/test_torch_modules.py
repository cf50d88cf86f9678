"""Modules that PyTorch refuses to pickle or to copy are raced all the same, and their winners come home."""

from dataclasses import replace

import pytest

import layerbench
from layerbench.harness.subjects.adapters import adapter_for
from layerbench.harness.subjects.bundle import placed_copy
from support.users_code import QUICKLY, cases_of, checked

torch = pytest.importorskip("torch")
nn = torch.nn
pytestmark = pytest.mark.filterwarnings("ignore::FutureWarning", "ignore::DeprecationWarning")
X = torch.randn(3, 8, generator=torch.Generator().manual_seed(0))


def mlp(change=lambda layer: None):
    torch.manual_seed(0)
    model = nn.Sequential(nn.Linear(8, 8), nn.BatchNorm1d(8), nn.Tanh(), nn.Linear(8, 4))
    change(model[0])
    return model.eval()


def prune(layer):
    from torch.nn.utils.prune import l1_unstructured

    l1_unstructured(layer, "weight", 0.3)


def gated(x):
    return x * torch.sigmoid(1.7 * x)


def with_a_scripted_function():
    model, scripted = mlp(), torch.jit.script(gated)
    model.register_forward_hook(lambda module, args, y: scripted(y))
    return model


MODELS = {
    "weight norm": lambda: mlp(nn.utils.parametrizations.weight_norm),
    "spectral norm": lambda: mlp(nn.utils.parametrizations.spectral_norm),
    "orthogonal": lambda: mlp(nn.utils.parametrizations.orthogonal),
    "the older weight norm": lambda: mlp(nn.utils.weight_norm),
    "pruned": lambda: mlp(prune),
    "scripted": lambda: torch.jit.script(mlp()),
    "traced": lambda: torch.jit.trace(mlp(), X),
    "a scripted function": with_a_scripted_function,
}


@pytest.mark.parametrize("name", MODELS)
def test_it_is_verified_in_float64_with_the_gradients_of_its_own_parameters(name, tmp_path):
    model = MODELS[name]()
    ((_, data, failure),) = checked(cases_of(tmp_path, model, X, variants=["eager"], keys=["mode=forward_backward"]))
    assert failure is None and "reference_type" not in {note.code for note in data.notes}
    assert {f"grad.{name}" for name, _ in model.named_parameters()} <= set(data.expected)
    assert data.expected["y"] == pytest.approx(model(X).detach().numpy(), abs=1e-5)


@pytest.mark.parametrize("name", MODELS)
def test_its_winner_runs_on_a_copy(name):
    model = MODELS[name]()
    own = adapter_for("torch").bring_home(model, lambda copy: copy)
    own(X).sum().backward()
    assert torch.equal(own(X), model(X))
    assert all(one.grad is None for one in model.parameters())


def test_a_frozen_module_is_verified(tmp_path):
    ((_, _, failure),) = checked(cases_of(tmp_path, torch.jit.freeze(MODELS["scripted"]()), X, variants=["eager"]))
    assert failure is None


def test_a_lazy_layer_must_be_called_first():
    with pytest.raises(layerbench.UsageError, match="Call it once"):
        layerbench.race(nn.LazyLinear(4), X)


def test_a_packed_sequence_is_an_input(tmp_path):
    packed = nn.utils.rnn.pack_sequence([X[:2], X], enforce_sorted=False)
    ((_, data, failure),) = checked(cases_of(tmp_path, nn.LSTM(8, 4), packed, variants=["eager"]))
    assert failure is None and data.expected["y.0.0"].shape == (5, 4)


def test_sparse_inputs_stay_sparse_and_sparse_gradients_are_verified(tmp_path):
    class Graph(nn.Embedding):
        def forward(self, nodes, edges):
            assert edges.is_sparse
            features = super().forward(nodes)
            return torch.sparse.mm(edges.to(features.dtype), features)

    inputs, keys = (torch.tensor([4, 0, 2]), torch.eye(3).to_sparse()), ["mode=forward_backward"]
    ((_, data, failure),) = checked(
        cases_of(tmp_path, Graph(5, 2, sparse=True), *inputs, variants=["eager"], keys=keys)
    )
    assert failure is None and data.expected["grad.weight"].shape == (5, 2)


def test_a_module_may_take_gradients_in_its_forward_pass(tmp_path):
    class Forces(nn.Module):
        @torch.enable_grad()
        def forward(self, x):
            x = x.detach().requires_grad_()
            return torch.autograd.grad(x.sin().sum(), x)[0]

    ((_, data, failure),) = checked(cases_of(tmp_path, Forces(), X, variants=["eager"]))
    assert failure is None and data.expected["y"] == pytest.approx(X.cos().numpy(), abs=1e-6)


def test_float64_as_the_default_type_reaches_the_workers(tmp_path):
    with adapter_for("torch").keeping_settings():
        torch.set_default_dtype(torch.float64)
        cases = cases_of(tmp_path, {"stock": lambda x: x @ torch.eye(8)}, X.double())
    assert [failure for _, _, failure in checked(cases)] == [None]


def test_a_function_that_won_in_another_type_comes_home_with_its_weights_cast():
    model = mlp()
    result = layerbench.race({"mine": lambda x: model(x)}, X, dtype="fp64", in_process=True, **QUICKLY)
    assert torch.allclose(result.best(X.double()), model(X).double(), atol=1e-5)


def test_a_module_that_won_in_another_type_comes_home_with_its_plain_tensors_cast():
    class Projected(nn.Linear):
        def forward(self, x):
            return super().forward(x) @ self.basis

    model = Projected(8, 8)
    model.basis = torch.eye(8)
    result = layerbench.race(model, X, dtype="fp64", variants="eager", in_process=True, **QUICKLY)
    assert torch.allclose(result.best(X.double()), model(X).double(), atol=1e-5)


def test_the_winner_is_moved_with_its_plain_tensors(monkeypatch):
    """The meta device stands in for the GPU."""

    class Projected(nn.Linear):
        def forward(self, x):
            return super().forward(x) + self.offset

    model = Projected(8, 8)
    model.offset = torch.ones(8)
    result = layerbench.race(model, X, variants="eager", in_process=True, **QUICKLY)
    ((record, recipe),) = result._ranked
    moved = replace(recipe, device="gpu", traits=[*recipe.traits, "moved"])
    monkeypatch.setattr(layerbench.Race, "_ranked", [(record, moved)])
    monkeypatch.setattr("layerbench.harness.subjects.adapters.pytorch._cast", lambda tensor, *_: tensor.to("meta"))
    monkeypatch.setattr(nn.Module, "cuda", lambda module: module.to("meta"))
    assert result.best(X.to("meta")).is_meta
    assert {one.device.type for one in (model.offset, model.weight)} == {"cpu"}


@pytest.mark.parametrize("name", MODELS)
def test_it_can_be_cast_on_its_way_home(name):
    model = MODELS[name]()
    assert torch.allclose(placed_copy(model, "cpu", "float64", False)(X.double()), model(X).double(), atol=1e-5)


def test_casting_the_winner_leaves_the_callers_class_as_it_was():
    basis = torch.eye(8)

    class Projected(nn.Linear):
        def forward(self, x):
            return super().forward(x) * basis[0]

    model, method = Projected(8, 8), Projected.forward
    placed_copy(lambda x: model(x), "cpu", "float64", False)
    assert Projected.forward is method and model(X).dtype == torch.float32


def test_a_model_on_the_meta_device_must_be_given_weights():
    with pytest.raises(layerbench.UsageError, match="Load its weights"):
        layerbench.race(nn.Linear(8, 4, device="meta"), X)


@pytest.mark.parametrize(("packed", "advice"), [((X,), r"race\(model, \*inputs\)"), ({"input": X}, "kwargs=inputs")])
def test_a_model_that_fails_on_inputs_in_one_container_says_how_to_unpack_them(packed, advice, tmp_path):
    with pytest.raises(RuntimeError, match=f"TypeError: linear.*{advice}"):
        checked(cases_of(tmp_path, mlp(), packed, variants=["eager"]))


@pytest.mark.filterwarnings("ignore::UserWarning")
@pytest.mark.parametrize(("nested", "length", "noted"), [(True, 2, True), (False, 2, False), (True, 3, False)])
def test_a_note_explains_the_zeros_that_only_an_eager_encoder_gives_for_padding(nested, length, noted, tmp_path):
    layer = nn.TransformerEncoderLayer(8, 2, 8, batch_first=True)
    model, padding = nn.TransformerEncoder(layer, 1, enable_nested_tensor=nested).eval(), torch.arange(3) >= length
    cases = cases_of(tmp_path, model, X[None], kwargs={"src_key_padding_mask": padding[None]}, variants=["eager"])
    ((_, data, failure),) = checked(cases)
    assert failure is None and (data.expected["y"] == 0).any() == noted
    assert [note.code for note in data.notes] == ["layout"] * noted
