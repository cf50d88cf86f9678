"""What is right for a subject, and how far from it an honest variant may be. docs/race.md gives the rules."""

import copy
import math
from collections.abc import Iterator, Mapping
from contextlib import suppress
from dataclasses import replace
from itertools import product
from typing import Any

import numpy as np

from layerbench.harness.errors import first_line, root_cause
from layerbench.harness.subjects.adapters.base import TYPE_NAMES, Input
from layerbench.harness.subjects.bundle import Bundle, read_bundle
from layerbench.harness.subjects.inputs import held, varied
from layerbench.harness.subjects.runner import (
    FILLED,
    KEPT,
    NOT_FINITE,
    Runner,
    SubjectProblem,
    comparable,
    noise,
    not_finite,
    with_unmasked,
)
from layerbench.harness.subjects.trees import map_leaves
from layerbench.impls.base import GRAD, Arrays, Unsupported
from layerbench.impls.dtypes import DType, HostArray
from layerbench.impls.failures import is_out_of_memory
from layerbench.impls.notes import Note
from layerbench.impls.verify.check import BOUNDS, Tolerance, VerificationData, compare, row_squares
from layerbench.impls.verify.testdata import STEPS_IN_BOUND

STOCK_MULTIPLE = 3.0
"""A variant may be this many times as far from the reference as the stock one is, on top of the type's bound."""
SMALLEST_GRADIENT = 0.1
"""A gradient is judged against this share of a typical one's size if it is smaller, as one that cancels to zero is."""
LOOSE = 0.1
"""A relative tolerance above this gets a note."""
PATTERNS: dict[DType, int] = {"fp64": 1, "fp32": 1, "tf32": 4, "fp16": 4, "bf16": 4}
"""How many patterns of perturbation are tried. In the narrow types one is about as large as real rounding, and so may
miss a kink that an honest variant crosses."""
NUDGE = 3e-4
"""A relative change in the inputs that survives fp32's rounding, but moves a smooth function by under fp16's bound."""
FILL, FILL_GAP = -9e3, 100.0
"""A mask's fill value is below the first, as -1e4 is in any type, and this many times as large as all other values."""
SAME_RESULTS = Note(
    "same_results",
    "Other inputs like the example give the same results, so a result that was cached might pass.",
    "Give an example of random values.",
)
PLAIN_OUTPUTS = "Make it return its results as plain arrays, or tuples, lists, dicts or dataclasses of them."
OTHER_PARAMETERS = Note(
    "other_parameters", "The rivals' parameters do not match by name, so only the inputs' gradients were verified."
)


def _answer(runner: Runner, inputs: Arrays) -> dict[str, HostArray]:
    runner.load({}, inputs)
    runner.step()
    runner.wait()
    return {name: np.array(values) for name, values in runner.results().items()}


class _Reference:
    """`problem` is the stock way to run the reference, in the row's type."""

    def __init__(self, problem: SubjectProblem, bundle: Bundle) -> None:
        self._stock, self._bundle, self.notes = problem, bundle, list[Note]()
        self._wide = replace(problem, recipe=replace(problem.recipe, dtype="fp64"))
        self.unread = list[str]()
        self._last_stock: tuple[Arrays, dict[str, HostArray]] | None = None

    def _runner(self, problem: SubjectProblem) -> Runner:
        """With its own copy of each object among the inputs, which a call may change, as it does a cache of keys."""
        copies: dict[int, Any] = {}

        def own(_: str, leaf: Any) -> Any:
            with suppress(Exception):
                return leaf if isinstance(leaf, Input) else copy.deepcopy(leaf, copies)
            return leaf

        return Runner(problem, replace(self._bundle, call=map_leaves(own, self._bundle.call, "x")))

    def _run(self, problem: SubjectProblem, inputs: Arrays) -> dict[str, HostArray]:
        runner = self._runner(problem)
        seen = runner.adapter.watch(runner.model)
        answer = _answer(runner, inputs)
        self.notes += [note for note in seen if note not in self.notes]
        self.unread = runner.unread_outputs()
        return answer

    def exact(self, inputs: Arrays) -> dict[str, HostArray]:
        """In float64, or from then on in the subject's own type if it cannot run so."""
        try:
            answer = self._run(self._wide, inputs)
            self._check_same_function(answer, inputs)
            return answer
        except Exception as error:
            own = self._stock.recipe.own_dtype
            if self._wide.recipe.dtype == own or is_out_of_memory(error):
                raise
            plainest = self._wide.recipe.book.plainest()
            self._wide = replace(self._wide, recipe=replace(self._wide.recipe, dtype=own, variant=plainest))
            how = f"{plainest} in {TYPE_NAMES[own]}".lstrip()
            cause = f"The reference ran {how}, since it fails in float64 ({first_line(error)[:200]})."
            self.notes.append(Note("reference_type", cause))
            return self._run(self._wide, inputs)

    def _check_same_function(self, answer: Arrays, inputs: Arrays) -> None:
        """Raises an error if float64 gives what no run in the subject's own type could."""
        own = self._stock.recipe.own_dtype
        if self._wide.recipe.dtype == own:
            return
        if any((abs(one) == np.finfo(np.float64).max).any() for one in answer.values() if one.dtype == np.float64):
            raise ValueError("it then returns that type's largest value")
        # Only for the first inputs, which need the stock variant's answer anyway.
        if self._last_stock is not None or not (stock := self.stock(inputs)):
            return
        if self._stock.recipe.dtype == own and any(one.shape != answer.get(k, one).shape for k, one in stock.items()):
            raise ValueError("its results then have other shapes")
        if not _alike(_outputs(answer), stock, "bf16") and self._differs_steadily(answer, inputs):
            raise ValueError("its results then differ by more than rounding explains")

    def _differs_steadily(self, answer: Arrays, inputs: Arrays) -> bool:
        """Whether the subject's own type gives another answer, which smoothly follows a small change in its inputs.

        Seeded noise and the signs of eigenvectors do. An ill-conditioned function does not, and float64 is right.
        """
        own = replace(self._stock, recipe=replace(self._stock.recipe, dtype=self._stock.recipe.own_dtype))
        with suppress(Exception):
            first = _outputs(_answer(self._runner(own), inputs))
            moved = self._moved(own, inputs, 0, NUDGE)
            # Results that do not move at all may have lost every digit to cancellation.
            follows = _alike(first, moved, "fp16") and any((one != moved[name]).any() for name, one in first.items())
            return follows and not _alike(_outputs(answer), first, "bf16")
        return False

    def advice_on_unpacking(self) -> str:
        """For an example that is one container, as an exporter takes its inputs and a tokenizer gives them."""
        args, kwargs = self._bundle.call
        if kwargs or len(args) != 1 or not isinstance(args[0], Mapping | tuple | list):
            return ""
        unpacked = "kwargs=inputs" if isinstance(args[0], Mapping) else "*inputs"
        return f"It was given one {type(args[0]).__name__}. To pass what that holds, write race(model, {unpacked})"

    def twice(self, inputs: Arrays) -> tuple[dict[str, HostArray], dict[str, HostArray]]:
        """A fresh copy's first and second answers, in the type that `exact` has settled on."""
        runner = self._runner(self._wide)
        return _answer(runner, inputs), _answer(runner, inputs)

    @property
    def precision(self) -> DType:
        """The type whose bound tells a real change in an answer from rounding."""
        return max(self._wide.recipe.dtype, "fp32", key=BOUNDS.__getitem__)

    def stock(self, inputs: Arrays) -> dict[str, HostArray]:
        """Empty where the reference cannot run in the row's type. The type's bound alone then holds."""
        if self._last_stock is None or self._last_stock[0] is not inputs:
            self._last_stock = inputs, {}
            with suppress(Exception):
                if not self._stock.recipe.refusal():
                    self._last_stock = inputs, self._run(self._stock, inputs)
        return self._last_stock[1]

    def perturbed(self, inputs: Arrays) -> Iterator[dict[str, HostArray]]:
        """With the inputs and parameters moved as rounding may move them, in each pattern one way and then the other.

        A ReLU or a maximum that is within rounding of its kink flips in one of the two.
        """
        dtype = self._stock.recipe.dtype
        size = BOUNDS[dtype] / STEPS_IN_BOUND
        for pattern, sign in product(range(PATTERNS[dtype]), (1, -1)):
            yield self._moved(self._wide, inputs, pattern, sign * size)

    def _moved(self, problem: SubjectProblem, inputs: Arrays, pattern: int, step: float) -> dict[str, HostArray]:
        def factors(name: str, shape: tuple[int, ...]) -> HostArray:
            return np.asarray(1 + step * noise(problem.seed + pattern, name, shape).astype(np.float64))

        runner = self._runner(problem)
        runner.adapter.perturb(runner.parameters, factors)
        moved = {name: x * factors(name, x.shape) if x.dtype.kind in "fc" else x for name, x in inputs.items()}
        return _answer(runner, moved)


def _outputs(results: Arrays) -> Arrays:
    """Those that are floats. Integers and gradients can jump when an input is moved a little."""
    return {name: one for name, one in results.items() if one.dtype.kind == "f" and not name.startswith((GRAD, KEPT))}


def _fills(results: Arrays) -> dict[str, HostArray]:
    """Where outputs such as masked logits hold a fill value, by the names that `with_unmasked` takes."""
    marks = {}
    for name, values in results.items():
        if values.dtype.kind == "f" and not name.startswith((KEPT, GRAD)) and (filled := values < FILL).sum() > 1:
            rest = abs(values[~filled])
            if rest.size and rest.max() < -values[filled].max() / FILL_GAP:
                marks[FILLED + name] = filled
    return marks


def _row_misses(got: Arrays, name: str, expected: HostArray) -> HostArray:
    """Squared distances by row, or for integers a count of the entries that differ. What overflowed excuses nothing."""
    if name not in got or got[name].shape != expected.shape:
        return np.zeros(1)
    if expected.dtype.kind != "f":
        return np.array([np.count_nonzero(got[name] != expected)], float)
    with np.errstate(all="ignore"):
        return np.nan_to_num(row_squares(np.asarray(got[name] - expected)), nan=0, posinf=0)


def _tolerances(expected: Arrays, stock: Arrays, perturbed: list[Arrays]) -> dict[str, HostArray]:
    gradients = [float(np.mean(np.square(one))) for name, one in expected.items() if name.startswith(GRAD)]
    tolerances = {}
    for name, values in expected.items():
        if name.startswith(KEPT):
            continue
        kinked = name.startswith(GRAD) or values.dtype.kind != "f"
        moves = sorted((_row_misses(one, name, values) for one in perturbed if kinked), key=np.sum)
        misses = [(STOCK_MULTIPLE, _row_misses(stock, name, values)), *((1.0, rows) for rows in moves[-2:])]
        if values.dtype.kind != "f":
            tolerances[name] = np.array(Tolerance(whole=sum(weight * rows.sum() for weight, rows in misses)))
            continue
        whole = sum(weight * math.sqrt(rows.sum()) for weight, rows in misses)
        row = sum(weight * math.sqrt(rows.max()) for weight, rows in misses)
        size = SMALLEST_GRADIENT**2 * values.size * float(np.median(gradients)) if name.startswith(GRAD) else 0.0
        tolerances[name] = np.array(Tolerance(whole**2, row**2, size))
    return tolerances


def _sizes(expected: Arrays, tolerances: Arrays) -> dict[str, float]:
    """The squared norm that each float result's error is relative to."""
    floats = (name for name in tolerances if expected[name].dtype.kind == "f")
    return {name: size for name in floats if (size := max(row_squares(expected[name]).sum(), tolerances[name][2]))}


def _stock_error(expected: Arrays, stock: Arrays, tolerances: Arrays) -> float:
    sizes = _sizes(expected, tolerances).items()
    return max((math.sqrt(_row_misses(stock, name, expected[name]).sum() / size) for name, size in sizes), default=0.0)


def _notes_on(expected: Arrays, error: float, tolerances: Arrays, dtype: DType) -> Iterator[Note]:
    """Says where the tolerance is much more than the type's bound. `error` is the stock variant's."""
    sizes = _sizes(expected, tolerances).items()
    widest, loosest = max(((math.sqrt(tolerances[name][0] / size), name) for name, size in sizes), default=(0.0, ""))
    if error > BOUNDS[dtype] / STOCK_MULTIPLE:
        cause = f"The stock variant's own error is {error:.2g}, and {STOCK_MULTIPLE:g} times that is allowed"
        yield Note("stock_error", f"{cause} on top of the bound of {BOUNDS[dtype]:g}.")
    if widest > LOOSE:
        cause = f"Rounding in {dtype} moves {loosest} so far that an error of {widest:.0%} in it would pass."
        yield Note(
            "loose", cause, "To check a new kernel, race it in a wider type too." * (BOUNDS[dtype] > BOUNDS["fp32"])
        )


def _other_inputs_and_answer(reference: _Reference, example: Arrays, turn: int, dtype: DType) -> tuple[Arrays, Arrays]:
    """The most changed inputs for which the reference is defined. The last resort is the example itself."""
    for roll_floats in (True, False):
        inputs = varied(example, turn, dtype, roll_floats)
        with suppress(Exception):
            answer = reference.exact(inputs)
            if not any(np.isnan(values).any() for name, values in answer.items() if not name.startswith(KEPT)):
                return inputs, answer
    return example, reference.exact(example)


def _alike(answer: Arrays, other: Arrays, dtype: DType) -> bool:
    """Whether the one's results would pass for the other's, within the type's bound."""
    first, second = (
        {name: np.nan_to_num(x, posinf=0, neginf=0) for name, x in one.items() if x.size and not name.startswith(KEPT)}
        for one in (answer, other)
    )
    first, second = (with_unmasked(one, _fills(first)) for one in (first, second))
    return not compare(second, VerificationData({}, {}, first), dtype).failure


def _check_usable(reference: _Reference, answer: Arrays, inputs: Arrays) -> None:
    """Raises Unsupported where there is no one right answer to hold a rival to."""
    if not any(values.size and not name.startswith(KEPT) for name, values in answer.items()):
        raise Unsupported(Note("no_output", "It returns no array or number.", PLAIN_OUTPUTS))
    for name, values in answer.items():
        if name.startswith(KEPT):
            if not np.array_equal(values, comparable(inputs[name.removeprefix(KEPT)]), equal_nan=True):
                raise Unsupported(Note("changed_input", f"It changes {name}.", "Make it work on a copy."))
        elif np.isnan(values).any():
            raise Unsupported(Note("nan", f"It gives NaN in {name}.", "Give inputs for which it is defined."))
    again, second = reference.twice(inputs)
    # The loosest bound, since sums in no fixed order also differ from one call to the next.
    if not _alike(answer, again, "bf16"):
        advice = "Pass its noise as an input, or call eval() on the model."
        raise Unsupported(Note("random", "It gives other results at each call, so none can be verified.", advice))
    if _alike(answer, again, reference.precision) and not _alike(again, second, reference.precision):
        cause = "It keeps a state: a second call on the same inputs gives other results, so no time can be verified."
        advice = "Pass its state as plain arrays that it leaves as they are, or call eval() on the model."
        raise Unsupported(Note("state", cause, advice))


def _first_answer(reference: _Reference, example: Arrays, problem: SubjectProblem) -> Arrays:
    """A model file that fails has no code of the user's to debug, so it is refused with its framework's words."""
    try:
        return reference.exact(example)
    except Exception as error:
        if isinstance(error, Unsupported) or is_out_of_memory(error):
            raise
        if "file" not in problem.recipe.traits:
            if isinstance(error, TypeError | AttributeError) and (advice := reference.advice_on_unpacking()):
                raise RuntimeError(f"{type(error).__name__}: {first_line(error)}. {advice}") from error
            raise
        cause = f"{problem.recipe.framework} cannot run the file on these inputs ({root_cause(error)})."
        advice = "If it needs other sizes or values, give them as workload.NAME=VALUE."
        raise Unsupported(Note("model_file", cause, advice)) from error


def make_test_data(problem: SubjectProblem, index: int, with_parameters: bool) -> VerificationData:
    """Without `with_parameters`, only the gradients of the inputs are expected."""
    bundle, dtype = read_bundle(problem.bundle), problem.recipe.dtype
    narrowest = max(dtype, problem.recipe.own_dtype, key=BOUNDS.__getitem__)
    reference = _Reference(replace(problem, with_dropout=False), bundle)
    example = {name: held(like.values, narrowest) for name, like in bundle.inputs.items()}
    if index:
        inputs, answer = _other_inputs_and_answer(reference, example, index, narrowest)
    else:
        inputs, answer = example, _first_answer(reference, example, problem)
        _check_usable(reference, answer, inputs)
        if unread := reference.unread:
            names = ", ".join(unread[:3]) + f" and {len(unread) - 3} more" * (len(unread) > 3)
            reference.notes.append(
                Note("unverified_output", f"Some outputs were not verified: {names}.", PLAIN_OUTPUTS)
            )
        if _alike(answer, _other_inputs_and_answer(reference, example, 1, narrowest)[1], dtype):
            reference.notes.append(SAME_RESULTS)
    if not with_parameters and problem.mode != "forward":
        reference.notes.append(OTHER_PARAMETERS)
    kept = {
        name for name in answer if with_parameters or not name.startswith(GRAD) or name.removeprefix(GRAD) in inputs
    }
    expected = {name: values for name, values in answer.items() if values.size and name in kept}
    marks = {name: not_finite(values) for name, values in expected.items() if not np.isfinite(values).all()}
    expected |= {name: np.where(marked, 0, expected[name]) for name, marked in marks.items()}
    kinked = any(
        name.startswith(GRAD) or (one.dtype.kind != "f" and not name.startswith(KEPT)) for name, one in expected.items()
    )
    fills = _fills(expected)
    expected, stock = with_unmasked(expected, fills), with_unmasked(reference.stock(inputs), fills)
    tolerances = _tolerances(expected, stock, list(reference.perturbed(inputs)) if kinked else [])
    error = _stock_error(expected, stock, tolerances)
    reference.notes += _notes_on(expected, error, tolerances, dtype)
    # An empty result has only a shape to compare. As integers, it has no norm to divide by.
    expected |= {name: np.zeros(one.shape, np.int8) for name, one in answer.items() if not one.size and name in kept}
    weights = {NOT_FINITE + name: marked for name, marked in marks.items()} | fills
    return VerificationData(weights, inputs, expected, {}, tolerances, reference.notes, error if stock else None)
