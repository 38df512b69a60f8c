"""Many logistic regressions on one matrix at once, by preconditioned Newton-CG.

Each problem has its own training rows and labels, and equals scikit-learn's `StandardScaler` followed by
`LogisticRegression(C, class_weight="balanced")` on those rows. No standardised copy is made for a problem:
standardising only rescales the penalty of each feature, so all problems share every matrix product.
"""

import math
from collections.abc import Callable

import numpy as np
import torch
from jaxtyping import Bool, Float
from torch import Tensor
from torch.nn.functional import softplus

from anchorlens.core.errors import AnchorlensError

MAX_NEWTON_STEPS = 60
FLOAT32_STEPS = 12  # a problem that needs more has usually met rounding, so float64 carries on from there
MAX_CG_STEPS = 500
TOLERANCE = 5e-5  # on the standardised gradient's norm, or on the largest change of a logit in a step
MAX_FLOAT32_OFFSET = 30  # in standard deviations: float32 loses digits on rows further from the shared centre
ROUNDING = 1e-5  # a feature that varies by less than this share of a typical one counts as constant
CHUNK_ELEMENTS = 2**21  # of a float64 temporary

Parameters = Float[Tensor, "problem column"]


class LogisticSolver:
    """Holds one feature matrix on a device, for any number of calls to `fit`."""

    def __init__(self, features: Float[Tensor, "row feature"], *, device: str | torch.device = "cpu") -> None:
        self._features = features.detach().to(float64_device(device))
        n_rows, width = features.shape
        dtype = torch.promote_types(features.dtype, torch.float32)
        # A median, unlike a mean, stays near every training set when a held-out row is an outlier.
        self._centre = self._features[:: max(1, n_rows // 15)].to(dtype).median(dim=0).values
        self._matrix = self._centred(torch.float32, device)
        if not self._matrix.sum(dim=0).isfinite().all():
            raise AnchorlensError(
                "The activations hold NaN or infinite values, so no probe can be fitted. "
                "If the model ran in float16, run it in bfloat16 or float32."
            )
        self._spectrum = _leading_directions(self._matrix, rank=min(width, n_rows, 32 + n_rows // 32, 256))

    def fit(
        self,
        train: Bool[np.ndarray | Tensor, "problem row"],
        labels: Bool[np.ndarray | Tensor, "#problem row"],
        *,
        penalty: float,
    ) -> tuple[Float[Tensor, "problem feature"], Float[Tensor, " problem"]]:
        """Weights and biases for the raw features, in float64 on the CPU. `penalty` is scikit-learn's C."""
        if not 0 < penalty < math.inf:
            raise AnchorlensError(f"penalty must be a positive number, not {penalty!r}.")
        device = self._features.device
        mask = torch.from_numpy(np.array(train, dtype=bool)).to(device)
        positive = torch.from_numpy(np.array(labels, dtype=bool)).to(device).expand_as(mask)
        size = mask.sum(dim=1, keepdim=True).double()
        positives = (mask & positive).sum(dim=1, keepdim=True)
        if ((positives == 0) | (positives == size)).any():
            raise AnchorlensError("A probe needs both classes among its training rows.")
        class_size = torch.where(positive, positives, size - positives)
        cost = mask * (penalty * size / (2 * class_size))
        sign = 2.0 * positive - 1
        mean, std = self._moments(mask / size)

        solution = torch.zeros_like(mean)
        solved = mask.new_zeros(len(mask))

        def attempt(which: Tensor, matrix: Tensor, steps: int) -> None:
            parts = (solution.nan_to_num(0, 0, 0), cost, sign, mean, std)
            start, *problems = (part[which].to(matrix.dtype).to(matrix.device) for part in parts)
            directions, variances = (part.to(matrix) for part in self._spectrum)
            parameters, converged = _Problems(matrix, directions, variances, *problems).solve(start, steps)
            solution[which] = parameters.to(device).double()
            solved[which] = converged.to(device)

        well_scaled = ((mean.abs() <= MAX_FLOAT32_OFFSET * std) | (std == 0)).all(dim=1)
        if well_scaled.any():
            attempt(well_scaled, self._matrix, FLOAT32_STEPS)
        if not solved.all():
            attempt(~solved, self._centred(torch.float64, device), MAX_NEWTON_STEPS)
        if not solved.all():
            raise AnchorlensError(
                f"{int((~solved).sum())} of {len(solved)} probes did not converge with penalty={penalty:g}. "
                "Use a smaller value, which regularises more."
            )
        weight = solution[:, :-1]
        bias = solution[:, -1] - weight @ self._centre.double()
        return weight.cpu(), bias.cpu()

    def _centred(self, dtype: torch.dtype, device: str | torch.device) -> Float[Tensor, "row column"]:
        """The features less their centre, then a column of ones for the bias."""
        matrix = self._features.new_ones(len(self._features), len(self._centre) + 1, dtype=dtype)
        centre = self._centre.to(torch.promote_types(self._centre.dtype, dtype))
        for rows, target in zip(_chunks(self._features), _chunks(matrix, like=self._features), strict=True):
            target[:, :-1] = rows - centre
        return matrix.to(device)

    def _moments(self, share: Float[Tensor, "problem row"]) -> tuple[Parameters, Parameters]:
        """Each training set's mean and standard deviation. The latter is 0 for constants and the bias."""
        mean = share.new_zeros(len(share), len(self._centre))
        square = torch.zeros_like(mean)
        for rows, part in zip(_chunks(self._features), _chunks(share.T, like=self._features), strict=True):
            centred = rows - self._centre.double()
            mean += part.T @ centred
            square += part.T @ centred.square_()
        variance = square - mean**2
        # Equal activations from different batches differ by rounding, which scaling would blow up.
        rounding = (ROUNDING * self._centre.double().abs().median()) ** 2
        std = torch.where(variance > 1e-12 * square + rounding, variance, 0).sqrt()
        return torch.nn.functional.pad(mean, (0, 1)), torch.nn.functional.pad(std, (0, 1))


def float64_device(device: str | torch.device) -> torch.device:
    """Where the float64 steps run for work on `device`. MPS has no float64."""
    return torch.device(device if torch.device(device).type == "cuda" else "cpu")


def logits(
    features: Float[Tensor, "row feature"],
    weight: Float[Tensor, "problem feature"],
    bias: Float[Tensor, " problem"],
) -> Float[Tensor, "row problem"]:
    """Every probe's logit for every row, on the CPU. In float64: a folded-in bias cancels large activations."""
    device = float64_device(features.device)
    weight = weight.to(device).double()
    bias = bias.to(device).double()
    parts = [rows.to(device).double() @ weight.T + bias for rows in _chunks(features.detach())]
    result = torch.cat(parts).cpu()
    if not result.isfinite().all():
        raise AnchorlensError(
            "The activations hold NaN or infinite values, so the probes cannot score them. "
            "If the model ran in float16, run it in bfloat16 or float32."
        )
    return result


def _chunks(rows: Tensor, *, like: Tensor | None = None) -> tuple[Tensor, ...]:
    """A few rows at a time: as many as a chunk of `like` has, if that is given."""
    width = rows.shape[1] if like is None else like.shape[1]
    return rows.split(max(1, CHUNK_ELEMENTS // width))


def _leading_directions(
    matrix: Float[Tensor, "row column"], *, rank: int
) -> tuple[Float[Tensor, "column rank"], Float[Tensor, " rank"]]:
    """A sketch of the correlation matrix's top eigenvectors. It sets the speed, never the solution."""
    sample = matrix[:: max(1, len(matrix) // (16 * rank))]
    sample = sample - sample.mean(dim=0)
    sample /= torch.linalg.vector_norm(sample, dim=0).clamp_min(1e-20)
    start = torch.randn(len(sample), rank, generator=torch.Generator().manual_seed(0)).to(sample)
    sketch = sample.T @ (sample @ (sample.T @ start))
    basis = torch.linalg.qr(sketch.to(float64_device(matrix.device))).Q  # MPS lacks these decompositions too
    projected = (sample @ basis.to(sample)).to(basis.device).double()
    variances, rotation = torch.linalg.eigh(projected.T @ projected)
    return basis @ rotation.float(), variances.clamp_min(0).float()


class _Problems:
    """Minimises sum(cost · log(1 + exp(−sign · logit))) + ‖std · parameters‖² / 2, one problem per row."""

    def __init__(
        self,
        matrix: Float[Tensor, "row column"],
        directions: Float[Tensor, "column rank"],
        variances: Float[Tensor, " rank"],
        cost: Float[Tensor, "problem row"],
        sign: Float[Tensor, "problem row"],
        mean: Parameters,
        std: Parameters,
    ) -> None:
        self.matrix = matrix
        self.directions = directions
        self.variances = variances
        self.cost = cost
        self.sign = sign
        self.mean = mean
        self.ridge = std**2
        self.inverse_std = torch.where(std > 0, 1 / std, 0)  # so a constant feature keeps a weight of 0

    def solve(self, start: Parameters, steps: int) -> tuple[Parameters, Bool[Tensor, " problem"]]:
        """The solutions, and which of them converged."""
        parameters = start.clone()
        margin = self.sign * (parameters @ self.matrix.T)
        done = torch.zeros_like(self.cost[:, :1], dtype=torch.bool)
        for _ in range(steps):
            miss = torch.sigmoid(-margin)
            gradient = self.ridge * parameters - (self.cost * self.sign * miss) @ self.matrix
            curvature = self.cost * miss * torch.sigmoid(margin)
            total = curvature.sum(dim=1, keepdim=True).clamp_min(1e-20)
            # The penalty gives every weight a curvature of at least 1, so this bounds the remaining error.
            error = self._standardised(gradient).norm(dim=1, keepdim=True) + gradient[:, -1:].abs() / total
            done |= error < TOLERANCE
            if done.all():
                break
            accuracy = torch.maximum(error.clamp(1e-2, 0.1), 0.3 * TOLERANCE / error)
            step, exact = self._newton_step(gradient * ~done, curvature, total, accuracy)
            change = self.sign * (step @ self.matrix.T)
            parameters += self._step_size(parameters, step, gradient, margin, change) * step
            margin = self.sign * (parameters @ self.matrix.T)
            # With a large C, rounding keeps the gradient above the tolerance even at the optimum.
            done |= exact & (change.abs().amax(dim=1, keepdim=True) < TOLERANCE)
        return parameters, done[:, 0] & parameters.isfinite().all(dim=1)

    def _standardised(self, gradient: Parameters) -> Parameters:
        return torch.addcmul(gradient, self.mean, gradient[:, -1:], value=-1).mul_(self.inverse_std)

    def _preconditioner(self, total: Float[Tensor, "problem 1"]) -> Callable[[Parameters], Parameters]:
        """Inverts the Hessian as if all rows had one curvature and the sketch held all the correlation."""
        floor = 1 + total * self.variances[0]
        shrink = floor / (1 + total * self.variances) - 1
        scale = self.inverse_std / floor

        def precondition(residual: Parameters) -> Parameters:
            standard = self._standardised(residual)
            result = standard.addmm_((standard @ self.directions).mul_(shrink), self.directions.T).mul_(scale)
            result[:, -1:] = residual[:, -1:] / total - _dot(result, self.mean)
            return result

        return precondition

    def _newton_step(
        self, gradient: Parameters, curvature: Tensor, total: Tensor, accuracy: Tensor
    ) -> tuple[Parameters, Bool[Tensor, "problem 1"]]:
        """Conjugate gradients, until the residual has shrunk by `accuracy`; and whether it did."""
        precondition = self._preconditioner(total)
        step = torch.zeros_like(gradient)
        residual = -gradient
        direction = precondition(residual)
        size = _dot(residual, direction)
        target = size * accuracy**2
        for _ in range(MAX_CG_STEPS):
            active = size > target
            if not active.any():
                break
            product = (direction @ self.matrix.T).mul_(curvature) @ self.matrix
            product.addcmul_(self.ridge, direction)  # now the Hessian times the direction
            length = torch.where(active, size / _dot(direction, product), 0)
            step.addcmul_(length, direction)
            residual.addcmul_(length, product, value=-1)
            preconditioned = precondition(residual)
            previous = size
            size = _dot(residual, preconditioned)
            direction = preconditioned.addcmul_(torch.where(active, size / previous, 0), direction)
        return step, size <= target

    def _step_size(
        self, parameters: Parameters, step: Parameters, gradient: Parameters, margin: Tensor, change: Tensor
    ) -> Float[Tensor, "problem 1"]:
        """Backtracks until the loss falls. A step that moves no logit by more than 1 always lowers it."""
        reach = (change.abs() * (self.cost > 0)).amax(dim=1, keepdim=True)
        size = torch.ones_like(reach)

        def loss(size: Tensor) -> Tensor:
            moved = parameters + size * step
            return _dot(self.cost, softplus(-margin - size * change)) + _dot(self.ridge * moved, moved) / 2

        if (reach > 1).any():
            start = loss(0 * size)
            slope = _dot(gradient, step)
            for _ in range(40):
                too_far = (size * reach > 1) & (loss(size) > start + 1e-4 * size * slope)
                if not too_far.any():
                    break
                size = torch.where(too_far, size / 2, size)
        return size


def _dot(a: Tensor, b: Tensor) -> Float[Tensor, "problem 1"]:
    return (a * b).sum(dim=1, keepdim=True)
