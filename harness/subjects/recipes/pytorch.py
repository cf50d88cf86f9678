"""The variants of a PyTorch module or function."""

from layerbench.harness.subjects.adapters.base import TYPE_NAMES, cast_type
from layerbench.harness.subjects.recipes import onnx
from layerbench.harness.subjects.recipes.base import AS_GIVEN, Cookbook, Setting
from layerbench.impls.notes import Note

GRAPH = """\
import torch.utils._pytree as pytree

call = fast
static = pytree.tree_map_only(torch.Tensor, torch.clone, (args, kwargs))
stream, graph = torch.cuda.Stream(), torch.cuda.CUDAGraph()
stream.wait_stream(torch.cuda.current_stream())
with torch.cuda.stream(stream):
    for _ in range(3):
        call(*static[0], **static[1])
with torch.cuda.graph(graph, stream=stream):
    outputs = call(*static[0], **static[1])
buffers = pytree.tree_leaves(static)

@torch.inference_mode()
def fast(*args, **kwargs):
    for buffer, given in zip(buffers, pytree.tree_leaves((args, kwargs)), strict=True):
        if isinstance(buffer, torch.Tensor) and buffer.shape == given.shape:
            buffer.copy_(given)
        elif isinstance(buffer, torch.Tensor) or buffer != given:
            raise ValueError("The graph was captured for other shapes or arguments.")
    graph.replay()
    return pytree.tree_map_only(torch.Tensor, torch.clone, outputs)"""
COMPLEX_CAST = """\
for one in (*model.parameters(), *model.buffers()):  # model.to() would drop the imaginary parts.
    if one.is_complex() or one.is_floating_point():
        one.data = one.data.to(torch.{complex} if one.is_complex() else torch.{real})"""
EXPORT = """\
with torch.no_grad():
    results, result_tree = pytree.tree_flatten(model(*args, **kwargs))
example, input_tree = pytree.tree_flatten((args, kwargs))
# Copies, since the exporter would read a tensor that is passed twice from only one of its places.
apart = pytree.tree_map_only(torch.Tensor, torch.clone, (args, kwargs))
program = torch.onnx.export(model, apart[0], kwargs=apart[1], dynamo=True, verbose=False)"""
ONNX_CALL = """\
def fast(*args, **kwargs):
    given = input_tree.flatten_up_to((args, kwargs))
    if any(one != other for one, other in zip(given, example) if not isinstance(other, torch.Tensor)):
        raise ValueError("The model was exported for other arguments.")
    tensors = [one.detach() for one in given if isinstance(one, torch.Tensor)]
{run}
    return result_tree.unflatten([next(outputs) if isinstance(one, torch.Tensor) else one for one in results])"""
ONNX_ON_CPU = """\
    outputs = map(torch.from_numpy, session.run(None, {name: x.numpy() for name, x in zip(names, tensors)}))"""
ONNX_ON_GPU = """\
    tensors, binding = [x.contiguous() for x in tensors], session.io_binding()
    outputs = [one.new_empty(one.shape) for one in results if isinstance(one, torch.Tensor)]
    ends = [(binding.bind_input, name) for name in names]
    ends += [(binding.bind_output, one.name) for one in session.get_outputs()]
    for (bind, name), x in zip(ends, [*tensors, *outputs], strict=True):
        bind(name, x.device.type, x.device.index or 0, numpy.dtype(str(x.dtype)[6:]), x.shape, x.data_ptr())
    torch.cuda.current_stream().synchronize()
    session.run_with_iobinding(binding)
    binding.synchronize_outputs()
    outputs = iter(outputs)"""
NEEDS = {
    "channels_last": ("conv", "a module that has an nn.Conv2d"),
    "onnxruntime": ("module", "an nn.Module"),
}
"""The trait without which a word does not apply."""


def _export_refusal(setting: Setting) -> Note | None:
    if "onnxruntime" not in setting.traits:
        return Note("library", "ONNX Runtime or onnxscript is not installed.", onnx.INSTALL)
    if setting.device == "gpu" and "onnxruntime_gpu" not in setting.traits:
        return Note("library", "This build of ONNX Runtime has no CUDA provider.", onnx.INSTALL_GPU)
    if len(setting.words) > 1:
        return Note("option", "onnxruntime does not combine with other words.", "Give it a variant of its own.")
    if setting.mode != "forward":
        return Note("mode", "ONNX Runtime has no gradients.", "Try mode=forward.")
    if setting.narrows_fp32:
        return Note("dtype", "ONNX Runtime has no autocast.", "Cast the model and its inputs, as in model.half().")
    if "dropout" in setting.traits:
        return Note("option", "ONNX Runtime may leave out the dropout of a model in training.", "Pass model.eval().")
    return None


class TorchCookbook(Cookbook):
    words = ("eager", "accelerate", "channels_last", "compile", "max_autotune", "graph", "onnxruntime")
    has_gradients, lacks = True, ()

    def variants(self, setting: Setting) -> list[str]:
        gpu = setting.device == "gpu"
        ways = ["compile", "graph", "compile+graph"] if gpu else ["compile"]
        variants = ["eager", *ways]
        if "conv" in setting.traits:
            variants += ["channels_last", *(f"channels_last+{way}" for way in ways)]
        if "rnn" in setting.traits and gpu:
            variants += ["accelerate", "accelerate+graph", "accelerate+compile"]
        exports = {"module", "onnxruntime_gpu" if gpu else "onnxruntime"} <= set(setting.traits)
        return variants + ["onnxruntime"] * (exports and setting.mode == "forward" and not setting.narrows_fp32)

    def cast(self, setting: Setting) -> str | None:
        return None if setting.narrows_fp32 else super().cast(setting)

    def refusal(self, setting: Setting) -> Note | None:
        words = set(setting.words)
        if reason := super().refusal(setting):
            return reason
        for word, (trait, what) in NEEDS.items():
            if word in words and trait not in setting.traits:
                return Note("layer", f"{word} needs {what}.")
        if setting.device == "cpu" and "graph" in words:
            return Note("device", f"{setting.variant} needs a GPU.")
        return _export_refusal(setting) if "onnxruntime" in words else None

    def lines(self, setting: Setting) -> list[str]:
        lines, words, gpu = ["import torch", ""], setting.words, setting.device == "gpu"
        if gpu:
            tf32 = setting.dtype == "tf32"
            lines.append(f"torch.backends.cudnn.allow_tf32 = torch.backends.cuda.matmul.allow_tf32 = {tf32}")
            lines.append("torch.backends.cudnn.benchmark = True")
        if "module" in setting.traits and gpu and "moved" in setting.traits:
            lines.append("model = model.cuda()  # Give it inputs on the GPU.")
        if "module" in setting.traits and (cast := self.cast(setting)):
            line = COMPLEX_CAST if "complex" in setting.traits else "model = model.to(torch.{real})"
            lines.append(line.format(real=cast, complex=cast_type("complex64", cast)))
        if "onnxruntime" in words:
            lines[:1] = [
                *["import numpy"] * gpu,
                "import onnxruntime",
                "import torch",
                "import torch.utils._pytree as pytree",
            ]
            session = onnx.session_lines("program.model_proto.SerializeToString()", setting)
            return [*lines, EXPORT, *session, "", ONNX_CALL.format(run=ONNX_ON_GPU if gpu else ONNX_ON_CPU)]
        compiled, graph = bool({"compile", "max_autotune"} & set(words)), "graph" in words
        if "accelerate" in words:
            lines[:1] = ["import layerbench.torch", "import torch"]
            # Only an eager call can time the paths.
            lines.append(f"model = layerbench.torch.accelerate(model{'' if compiled else ', autotune=True'})")
        if "channels_last" in words:
            lines.append("model = model.to(memory_format=torch.channels_last)")
        if compiled:
            tuned = "max-autotune" if graph else "max-autotune-no-cudagraphs"
            mode = tuned if "max_autotune" in words else "reduce-overhead" if graph else None
            lines.append(f"model = torch.compile(model{f', mode={mode!r}' if mode else ''})".replace("'", '"'))
        captured = graph and not compiled
        # A graph cannot use the casts of the weights that autocast keeps from one call to the next.
        options = f'"{"cuda" if gpu else "cpu"}", torch.{TYPE_NAMES[setting.dtype]}{", cache_enabled=False" * captured}'
        contexts = [f"torch.autocast({options})"] if setting.narrows_fp32 else []
        if captured and setting.mode != "forward":
            lines.append("samples = tuple(x.detach().clone().requires_grad_(x.requires_grad) for x in args)")
            capture = "fast = torch.cuda.make_graphed_callables(model, samples, allow_unused_input=True)"
            return [*lines, *([f"with {contexts[0]}:", f"    {capture}"] if contexts else [capture])]
        if setting.mode == "forward" and setting.variant != AS_GIVEN:
            contexts.insert(0, "torch.no_grad()" if "autograd" in setting.traits else "torch.inference_mode()")
        if not contexts:
            return [*lines, "fast = model"]
        lines += [""] * bool(lines[-1]) + ["def fast(*args, **kwargs):", f"    with {', '.join(contexts)}:"]
        return [*lines, "        return model(*args, **kwargs)", *(["", GRAPH] if captured else [])]
