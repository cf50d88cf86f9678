"""A subject is called with what its example holds, and all that it returns is verified or named in a note."""

from collections import defaultdict
from dataclasses import dataclass, make_dataclass

import numpy as np
import pytest

import layerbench
from layerbench.harness.subjects.bundle import pickle_model
from layerbench.harness.subjects.recipes import Recipe
from layerbench.harness.subjects.trees import leaves
from support.users_code import QUICKLY, cases_of, checked, failures

torch = pytest.importorskip("torch")
X = torch.randn(8, 16, generator=torch.Generator().manual_seed(0))
Z = torch.complex(X, X.flip(0))


def strides(x):
    return x.stride() if isinstance(x, torch.Tensor) else tuple(stride // x.itemsize for stride in x.strides)


@pytest.mark.parametrize("view", [X.T, X[:, ::2], X[1:, :5], X[:, 3], X.expand(3, 8, 16), X[:, :1].expand(8, 4)])
@pytest.mark.parametrize("as_numpy", [False, True])
def test_an_input_keeps_its_strides(view, as_numpy, tmp_path):
    rivals = {"stock": lambda x: x * 2, "strided": lambda x: x * 2 * (strides(x) == view.stride())}
    assert not failures(tmp_path, rivals, view.numpy() if as_numpy else view)


def test_a_kernel_that_takes_a_slice_to_be_contiguous_is_wrong(tmp_path):
    rivals = {"stock": lambda x: x * x, "flat": lambda x: x.as_strided(x.shape, (x.shape[1], 1)) ** 2}
    assert set(failures(tmp_path, rivals, X[:, :8], keys=["mode=forward_backward"])) == {"flat"}


def test_overlapping_windows_are_copied(tmp_path):
    assert not failures(tmp_path, {"stock": lambda x: x * 2}, X.unfold(1, 4, 2))


def test_an_array_that_is_passed_twice_stays_one(tmp_path):
    rivals = {"stock": lambda q, k: q * k, "self": lambda q, k: q * q * (q is k)}
    assert not failures(tmp_path, rivals, X, kwargs={"k": X}, keys=["mode=forward_backward"])
    assert set(failures(tmp_path, rivals, X, X.clone())) == {"self"}


def test_inputs_whose_keys_read_alike_stay_apart(tmp_path):
    rivals = {"first": lambda d: d[1] * 2, "second": lambda d: d["1"] * 2}
    assert set(failures(tmp_path, rivals, {1: X, "1": X + 1})) == {"second"}


@pytest.mark.filterwarnings("ignore::FutureWarning", "ignore::DeprecationWarning")
def test_a_model_that_is_exported_with_a_tensor_passed_twice_reads_both_inputs():
    pytest.importorskip("onnxscript")
    model, recipe = (
        torch.nn.CosineSimilarity().eval(),
        Recipe("torch", "onnxruntime", [], "fp32", "fp32", "forward", "cpu"),
    )
    assert np.allclose(recipe.run(model, (X, X), {})["fast"](X, -X), -1)


def test_complex128_is_held_to_the_bound_of_fp64(tmp_path):
    rivals = {"stock": torch.fft.fft, "numpy": np.fft.fft, "narrow": lambda z: torch.fft.fft(z.cfloat()).cdouble()}
    assert set(failures(tmp_path, rivals, Z.cdouble() / 3)) == {"narrow"}


def test_complex_gradients_are_verified_across_frameworks(tmp_path):
    jax = pytest.importorskip("jax")
    rivals = {
        "stock": lambda z: torch.fft.fft(z * z),
        "jax": lambda z: jax.numpy.fft.fft(z * z),
        "half": lambda z: torch.fft.fft(z * z.detach()),
        "real": lambda z: torch.complex((y := torch.fft.fft(z * z)).real, y.imag.detach()),
    }
    assert set(failures(tmp_path, rivals, Z, keys=["mode=forward_backward"])) == {"half", "real"}


def test_complex_weights_keep_their_imaginary_parts_in_float64(tmp_path):
    class Filter(torch.nn.Module):
        def __init__(self):
            super().__init__()
            self.weight = torch.nn.Parameter(Z[0, :9].clone())

        def forward(self, x):
            return torch.fft.irfft(torch.fft.rfft(x) * self.weight)

    keys = ["mode=forward_backward", "dtype=fp32,fp64"]
    for _, data, failure in checked(cases_of(tmp_path, Filter(), X, variants=["eager"], keys=keys)):
        assert failure is None and not data.notes and data.expected["grad.weight"].shape == (9, 2)
        assert data.expected["y"] == pytest.approx(Filter()(X).detach().numpy(), abs=1e-5)


@dataclass(frozen=True, slots=True)
class Batch:
    values: object
    name: str | None = None


def test_a_dataclass_is_an_input_and_an_output(tmp_path):
    rivals = {
        "stock": lambda batch: Batch(batch.values * batch.values),
        "honest": lambda batch: Batch(batch.values**2),
        "value": lambda batch: Batch(batch.values**3),
        "gradient": lambda batch: Batch(batch.values * batch.values.detach()),
    }
    assert set(failures(tmp_path, rivals, Batch(X), keys=["mode=forward_backward"])) == {"value", "gradient"}


def test_a_defaultdict_keeps_its_default(tmp_path):
    assert not failures(tmp_path, {"stock": lambda d: d["x"] + d.default_factory()}, defaultdict(int, x=X))


def test_an_output_that_is_not_verified_is_named(tmp_path):
    ((_, data, _),) = checked(cases_of(tmp_path, {"policy": lambda x: (torch.distributions.Normal(x, 1), -x, None)}, X))
    (note,) = data.notes
    assert note.code == "unverified_output" and "verified: y.0 (Normal)." in note


def test_an_output_that_should_be_empty_must_be(tmp_path):
    rivals = {"stock": lambda x: (-x, x[x > 99]), "honest": lambda x: (-x, x[0, :0]), "full": lambda x: (-x, x[x > 0])}
    assert set(failures(tmp_path, rivals, X)) == {"full"}


@pytest.mark.filterwarnings("ignore::UserWarning")
def test_tensors_that_numpy_cannot_hold_are_passed_as_they_are_and_verified(tmp_path):
    odd = X.to(torch.float8_e4m3fn), torch.quantize_per_tensor(X, 0.1, 0, torch.qint8)
    odd += (torch.nested.nested_tensor([X, X[:2]]),)
    rivals = {"stock": lambda x, odd: (-x, *odd), "swapped": lambda x, odd: (-x, odd[1], odd[0], odd[2])}
    rivals["held"] = lambda x, given: (-x, odd[0], *given[1:])
    assert set(failures(tmp_path, rivals, X, odd)) == {"swapped"}


def test_jit_takes_options_as_static_and_a_pytree_whose_class_no_worker_can_import():
    jax = pytest.importorskip("jax")

    @jax.tree_util.register_dataclass
    @dataclass
    class State:
        weight: object

    def step(state, axes, activation, dtype):
        return State(activation(state.weight).sum(axes, dtype))

    inputs = State(jax.numpy.asarray(X.numpy())), (0,), jax.numpy.tanh, jax.numpy.float32
    result = layerbench.race(
        step, *inputs, variants="jit", timing=QUICKLY["timing"] | {"profile": "none"}, device="cpu"
    )
    assert result.winner == "jax jit", result
    assert np.allclose(result.best(*inputs).weight, X.tanh().sum(0), atol=1e-5)


def test_an_object_is_given_the_arrays_of_the_framework_that_it_calls(tmp_path):
    class Activation:
        def __call__(self, x):
            return torch.tanh(x)

    class Holder:
        def __init__(self):
            self.layer = torch.nn.Tanh()

        def __call__(self, x):
            return self.layer(x)

    cases = cases_of(tmp_path, {"stock": np.tanh, "calls": Activation(), "holds": Holder()}, X.numpy())
    assert [case.framework for case in cases] == ["numpy", "torch", "torch"]


def test_only_a_subject_that_has_a_pytree_brings_jax_to_its_workers():
    jax = pytest.importorskip("jax")
    node = jax.tree_util.register_dataclass(make_dataclass("N", ["value"]))
    assert b"adapters.jax" in pickle_model(lambda x: node(x))[0]
    assert b"adapters.jax" not in pickle_model(lambda x: {"N": x})[0]


def test_a_subclass_of_dict_keeps_its_attributes_whatever_its_constructor_takes(tmp_path):
    class Batch(dict):
        def __init__(self, x, scale):
            super().__init__(x=x)
            self.scale = scale

    class Attributes(dict):
        def __init__(self, *args):
            super().__init__(*args)
            self.__dict__ = self

    batch, subject = Batch(X, 3), {"stock": lambda batch, other: batch.scale * batch["x"] + other.x}
    ((_, data, failure),) = checked(cases_of(tmp_path, subject, batch, Attributes({"x": X + 1})))
    assert failure is None and batch["x"] is X
    assert data.expected["y"] == pytest.approx((4 * X + 1).numpy(), abs=1e-5)


ALIKE = {
    "a number and its text": lambda a, b: {1: a, "1": b},
    "a dot and a level": lambda a, b: {"p.q": a, "p": {"q": b}},
    "an index and a dot": lambda a, b: {"p": [a], "p.0": b},
    "two escapes": lambda a, b: {" 0": a, "\u0200": b},
}


@pytest.mark.parametrize("mode", ["forward", "forward_backward"])
@pytest.mark.parametrize("kind", ALIKE)
def test_outputs_whose_keys_read_alike_are_each_verified(tmp_path, kind, mode):
    pack = ALIKE[kind]
    rivals = {
        "stock": lambda x: pack(2 * x, 3 * x),
        "reordered": lambda x: dict(reversed(pack(2 * x, 3 * x).items())),
        "first": lambda x: pack(5 * x, 3 * x),
        "second": lambda x: pack(2 * x, 5 * x),
    }
    assert set(failures(tmp_path, rivals, X, keys=[f"mode={mode}"])) == {"first", "second"}


@pytest.mark.parametrize("kind", ALIKE)
def test_the_gradients_of_inputs_whose_keys_read_alike_are_each_verified(tmp_path, kind):
    def product(tree, weights=(1, 1)):
        a, b = (
            one * weight - one.detach() * (weight - 1)
            for (_, one), weight in zip(leaves(tree, ""), weights, strict=True)
        )
        return a * b

    rivals = {"stock": product, "first": lambda t: product(t, (2, 1)), "second": lambda t: product(t, (1, 2))}
    found = failures(tmp_path, rivals, ALIKE[kind](X, X + 1), keys=["mode=forward_backward"])
    assert set(found) == {"first", "second"}


def test_only_names_that_would_be_shared_are_numbered():
    names = [name for name, _ in leaves({"a.b": 0, 2: [0], 1: 0, "1": 0}, "y")]
    assert names == ["y.a.b", "y.2.0", "y.1", "y.1~2"]


def test_a_parameter_with_the_name_of_an_input_does_not_hide_its_gradient(tmp_path):
    class Scaled(torch.nn.Module):
        def __init__(self, slope):
            super().__init__()
            self.x, self.slope = torch.nn.ParameterList([torch.ones(())]), slope

        def forward(self, x):
            return (self.slope * x - (self.slope - 1) * x.detach()) * self.x[0]

    rivals = {"stock": Scaled(1), "same": Scaled(1), "steeper": Scaled(2)}
    assert set(failures(tmp_path, rivals, X.clone().requires_grad_(), keys=["mode=forward_backward"])) == {"steeper"}


def test_a_key_may_be_too_long_for_the_name_of_a_file():
    key = "accuracy " * 40
    rivals = {"stock": lambda d: {key: 2 * d[key]}, "other": lambda d: {key: 3 * d[key]}}
    result = layerbench.race(rivals, {key: np.linspace(-1, 1, 8)}, **QUICKLY)
    assert list(result.table.status) == ["ok", "wrong"], result
