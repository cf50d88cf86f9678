"""The variants of a JAX function or a Flax model."""

from layerbench.harness.subjects.recipes.base import Cookbook, Setting

NNX = """\
graph, weights, rest = nnx.split(model, nnx.Param, ...)
parameters, tree = jax.tree.flatten(weights)

def apply(state, *args, **kwargs):
    return nnx.merge(graph, tree.unflatten(state[0]), state[1], copy=True)(*args, **kwargs)"""
IS_STATIC = """\
def is_static(arg):
    data = [x for x in jax.tree.leaves(arg) if isinstance(x, (float, complex)) or hasattr(type(x), "__array__")]
    return arg is not None and type(arg).__hash__ is not None and not data
"""
NNX_CAST = """\
model = nnx.clone(model)
weights = nnx.state(model, nnx.Param)
nnx.update(model, jax.tree.map(lambda x: x if x.dtype.kind == "c" else x.astype("{0}"), weights))
model.set_attributes(param_dtype="{0}", raise_if_not_found=False)"""


def _with_precision(function: str, setting: Setting) -> str:
    """On a GPU, XLA's default for fp32 is TF32."""
    precision = {"fp32": "highest", "tf32": "tensorfloat32"}.get(setting.dtype) if setting.device == "gpu" else None
    if not precision:
        return function
    return f'jax.default_matmul_precision("{precision}")(lambda *a, **k: {function}(*a, **k))'


def _jitted(name: str, function: str, first: int) -> list[str]:
    """The example's arguments start at the function's `first`."""
    given = f"args, {first}" if first else "args"
    return [
        IS_STATIC,
        f"static = [i for i, arg in enumerate({given}) if is_static(arg)]",
        "names = [name for name, arg in kwargs.items() if is_static(arg)]",
        f"{name} = jax.jit({function}, static_argnums=static, static_argnames=names)",
    ]


def function_lines(function: str, setting: Setting) -> list[str]:
    function = _with_precision(function, setting)
    return _jitted("fast", function, 0) if "jit" in setting.words else [f"fast = {function}"]


def with_state(setting: Setting) -> list[str]:
    """Follows lines that define `parameters`, the `rest` of the state, and a pure `apply` that takes both as a pair."""
    apply = _with_precision("apply", setting)
    lines = _jitted("call", apply, 1) if "jit" in setting.words else [f"call = {apply}"]
    fast = ["def fast(*args, parameters=parameters, **kwargs):", "    return call((parameters, rest), *args, **kwargs)"]
    return ["", *lines, "", *fast]


class JaxCookbook(Cookbook):
    words = ("eager", "accelerate", "jit")
    has_gradients, lacks = True, ()

    def variants(self, setting: Setting) -> list[str]:
        ours = ["accelerate+jit"] * ("rnn" in setting.traits and setting.device == "gpu")
        return [*["eager"] * (setting.mode == "forward"), "jit", *ours]

    def lines(self, setting: Setting) -> list[str]:
        lines, jit = ["import jax", ""], "jit" in setting.words
        if "nnx" in setting.traits:
            lines.insert(1, "from flax import nnx")
            lines += [NNX_CAST.format(cast)] if (cast := self.cast(setting)) else []
        if "accelerate" in setting.words:
            lines.insert(1, "import layerbench.jax")
            lines.append("model = layerbench.jax.accelerate(model)")
        if "nnx" in setting.traits and (jit or setting.mode != "forward"):
            return [*lines, NNX, *with_state(setting)]
        return [*lines, *function_lines("model.apply" if "linen" in setting.traits else "model", setting)]
