"""Rounds each step's matrices so that, on its real inputs, it gives the float model's outputs."""

import logging
from collections.abc import Callable, Iterable, Mapping
from functools import reduce

import numpy as np
from numpy.typing import NDArray
from scipy.linalg import blas

from onnxmill.exporting.native.calibration.checkpoints import Checkpoints
from onnxmill.exporting.native.calibration.experts import fit_experts
from onnxmill.exporting.native.calibration.workbench import Batch, Workbench
from onnxmill.exporting.native.exporter import Exported
from onnxmill.exporting.native.schemes import block_scheme, head_name
from onnxmill.exporting.native.weights_file import Rounded, StackRounding
from onnxmill.families.architecture import Architecture, Experts
from onnxmill.graph.steps import LayerStep, layer_steps
from onnxmill.progress import Progress
from onnxmill.quantize.blocks import Blocks, BlockScheme
from onnxmill.quantize.gptq import factor, quantize_gptq
from onnxmill.quantize.heads import quantize_heads, score_moments
from onnxmill.quantize.rotation import Floats, balance_for, transposed

# The least-squares correction also fits the text's chance. In full, it gains nothing.
_CORRECTION_SHARE = 0.75
_RESIDUAL_SHARE = 0.5  # The residual holds all earlier errors, and so much more of chance.
_DENSE_SHRINKAGE = 0.5  # More than `factor`'s own: a correction leans on the correlations too.
_MOST_EVENING = 4  # of what tokens count for
_TINY = 1e-20
_SAMPLED_TOKENS = 1024  # enough for the moments of a head
_USUAL_NORMS = 3  # Ordinary tokens' residuals are within this many times their median.
logger = logging.getLogger(__name__)


def fit_step(
    exported: Exported,
    bench: Workbench,
    step: LayerStep,
    schemes: Mapping[str, BlockScheme],
    checkpoints: Checkpoints,
    inputs: list[Batch],
    exact: list[Batch] | None = None,
) -> dict[str, StackRounding]:
    """Saves the step's matrices, and gives them.

    `inputs` come through the quantized steps before it, and `exact` through the float ones.
    Without `exact`, it is only a draft, which shows how far the matrices' rounding goes wrong.
    """
    if step.role == "experts":
        # They are not corrected: each has too few tokens to tell a shortfall from chance.
        experts = fit_experts(exported, bench, step, schemes, inputs, draft=not exact)
        for expert, rounded in enumerate(experts):
            for name, matrix in rounded.items():
                checkpoints.save_matrix(name, matrix, expert)
    else:
        for name, matrix in _fit_matrices(exported, bench, step, schemes, inputs, exact).items():
            checkpoints.save_matrix(name, matrix)
    return {name: checkpoints.rounding(name) for name in step.matrices}


def _fit_matrices(
    exported: Exported,
    bench: Workbench,
    step: LayerStep,
    schemes: Mapping[str, BlockScheme],
    inputs: list[Batch],
    exact: list[Batch] | None,
) -> dict[str, Rounded]:
    weights = {name: exported.weights[name].read() for name in step.matrices}
    balance = balance_for(weights.values())
    counts = [_token_counts(batch.x) for batch in inputs]
    moments = _moments(inputs, counts)
    moments *= balance
    moments *= balance[:, None]
    factored = factor(moments, _DENSE_SHRINKAGE)
    del moments
    heads = _head_moments(exported, step, weights, inputs)

    def solve(shortfall: Floats) -> Floats:
        share = _RESIDUAL_SHARE if step.adds_to_residual else _CORRECTION_SHARE
        return share * factored.solve(shortfall * balance)

    corrections = {}
    if exact:
        streams = zip(inputs, exact, counts, strict=True)
        if _mends_residual(exported.architecture, step):
            [(name, weight)] = weights.items()
            multiply = bench.multiplier(name)
            corrections = {name: solve(_residual_shortfall(weight.shape, multiply, streams))}
        else:
            corrections = _corrections(weights, streams, solve)
    rounded = {}
    for name, weight in weights.items():
        weight /= balance
        weight += corrections.pop(name, 0)
        scheme = schemes[name]
        if name in heads:
            blocks = quantize_heads(weight, factored, scheme, heads[name], draft=not exact)
        else:
            blocks = quantize_gptq(weight, factored, scheme, draft=not exact)
        rounded[name] = Rounded(blocks, scheme.bits, balance)
    return rounded


def _moments(inputs: list[Batch], counts: list[Floats]) -> Floats:
    """[inputs, inputs]. Only one triangle is summed, in place."""
    width = inputs[0].x.shape[1]
    total: Floats = np.zeros((width, width), np.float32, order="F")
    for batch, count in zip(inputs, counts, strict=True):
        total = blas.ssyrk(1, (batch.x * np.sqrt(count)).T, 1, total, overwrite_c=True)
    total = total.T  # in row order
    total += transposed(total)
    total[np.diag_indices(width)] /= 2
    return total


def _head_moments(
    exported: Exported, step: LayerStep, weights: Mapping[str, Floats], inputs: list[Batch]
) -> dict[str, Floats]:
    """By the name of a `qkv` whose queries and keys meet as it makes them, with no norm between."""
    mixer, name = exported.architecture.attentions.get(step.layer), step.matrices[0]
    if step.role != "qkv" or not mixer or mixer.head_norms or mixer.joint_norms:
        return {}
    if mixer.reads_layer is not None:
        return {}
    every = -(-sum(len(batch.x) for batch in inputs) // _SAMPLED_TOKENS)
    x = np.concatenate([batch.x[every - 1 :: every] for batch in inputs])
    rows = slice(sum(mixer.qkv_sizes[:2]))
    made = x @ weights[name][rows].T
    if bias := exported.weights.get(f"{name}.bias"):
        made += bias.read()[rows]
    query, key = np.split(made.reshape(len(x), -1, mixer.head_size), [mixer.heads], axis=1)
    return {name: score_moments(query, key, mixer.rope.frequencies if mixer.rope else ())}


def _mends_residual(architecture: Architecture, step: LayerStep) -> bool:
    """A norm on the branch would rescale whatever we add to mend the residual."""
    mlp = architecture.layers[step.layer].mlp
    own_norm = step.role == "down" and isinstance(mlp, Experts) and mlp.own_norms
    return step.adds_to_residual and not (architecture.branch_norms or own_norm)


def _residual_shortfall(
    shape: tuple[int, ...],
    multiply: Callable[[Floats], Floats],
    streams: Iterable[tuple[Batch, Batch, Floats]],
) -> Floats:
    """[outputs, inputs]: how what the residual lacks after this matrix goes with each input."""
    total = np.zeros(shape, np.float32)
    for ours, theirs, count in streams:
        lack = multiply(theirs.x - ours.x) + _residual_drift(ours.hidden, theirs.hidden)
        total += _capped(lack, count).T @ ours.x
    return total


def _corrections(
    weights: Mapping[str, Floats],
    streams: Iterable[tuple[Batch, Batch, Floats]],
    solve: Callable[[Floats], Floats],
) -> dict[str, Floats]:
    """[outputs, inputs]: what brings each matrix's outputs toward the float model's.

    `streams` has each batch in both forms, and what its tokens count for. `solve` takes how each
    output's lack goes with each input.
    """
    # The matrices can wait until the sum is taken, which is cheaper.
    width = next(iter(weights.values())).shape[1]
    drift = np.zeros((width, width), np.float32)
    for ours, theirs, count in streams:
        drift += _capped(theirs.x - ours.x, count).T @ ours.x
    if sum(map(len, weights.values())) < width:
        return {name: solve(weight @ drift) for name, weight in weights.items()}
    mending = solve(drift)
    return {name: weight @ mending for name, weight in weights.items()}


def _token_counts(x: Floats) -> Floats:
    """[tokens, 1]. A few loud tokens would count for many, and the fit would rest on fewer."""
    return np.clip(_median_over_own(x), 1 / _MOST_EVENING, _MOST_EVENING)


def _capped(lack: Floats, count: Floats) -> Floats:
    """In place, and times `count`. What a token lacks beyond the median one is mostly chance."""
    lack *= count * np.minimum(_median_over_own(lack), 1)
    return lack


def _median_over_own(x: Floats) -> Floats:
    """[tokens, 1], of the tokens' norms."""
    norms = np.sqrt(np.einsum("ti,ti->t", x, x))[:, None] + _TINY
    ratios: Floats = np.median(norms) / norms
    return ratios


def _residual_drift(ours: Floats, exact: Floats) -> Floats:
    """[tokens, hidden size], discounted for tokens that serve as attention sinks.

    Theirs can be hundreds of times as large as the others', and would take over the fit. Every
    reader norms the residual, so an error counts only in proportion to it.
    """
    norms = np.linalg.norm(exact, axis=1, keepdims=True)
    usual = max(_USUAL_NORMS * np.median(norms), np.finfo(np.float32).tiny)
    drift: Floats = (exact - ours) * (usual / np.maximum(norms, usual)) ** 2
    return drift


def fit_head(exported: Exported, checkpoints: Checkpoints) -> Rounded:
    """From the streams that `calibrate_layers` left. A look-up could not undo a balance."""
    name, (_, _, quantized) = head_name(exported.architecture), _saved_streams(checkpoints)
    table = exported.weights[name]
    factored = factor(reduce(np.add, (one.x.T @ one.x for one in quantized)))
    scheme = block_scheme(name, table.shape[1])
    parts = (quantize_gptq(rows, factored, scheme) for rows in table.blocks())
    return Rounded(Blocks.joined(parts), scheme.bits, None)


def calibrate_layers(
    exported: Exported,
    bench: Workbench,
    rows: NDArray[np.int64],
    schemes: Mapping[str, BlockScheme],
    checkpoints: Checkpoints,
    progress: Progress,
) -> None:
    """Fits each layer to what the quantized ones before it give, into `checkpoints`."""
    total = len(exported.architecture.layers)
    first, exact, quantized = _saved_streams(checkpoints)
    if first:
        logger.info("Resuming calibration after layer %d of %d.", first, total)
    else:
        exact = bench.embed(rows)
        quantized = list(exact)

    progress("Calibrating layers", first, total)
    for layer in range(first, total):
        for step in (s for s in layer_steps(exported.architecture) if s.layer == layer):
            rounded = fit_step(exported, bench, step, schemes, checkpoints, quantized, exact)
            bench.advance(step, quantized, rounded, quick=True)
            bench.advance(step, exact, quick=True)
        done = layer + 1
        checkpoints.save_streams(done, exact + quantized)
        progress("Calibrating layers", done, total)


def _saved_streams(checkpoints: Checkpoints) -> tuple[int, list[Batch], list[Batch]]:
    """How many layers are finished, and the float and quantized streams after them."""
    layers, both = checkpoints.streams()
    return layers, both[: len(both) // 2], both[len(both) // 2 :]
