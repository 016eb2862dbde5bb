"""The Muon optimizer (Jordan et al., 2024) for convolution kernels, with Adam for all other parameters."""

from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor
from torch.optim.adam import adam
from torch.optim.optimizer import ParamsT

NEWTON_SCHULZ_COEFFICIENTS, NEWTON_SCHULZ_STEPS = (3.4445, -4.7750, 2.0315), 5
MOMENTUM = 0.9
# An orthogonal update is far smaller per weight than Adam's, so it takes a higher learning rate.
KERNEL_LR_FACTOR = 4.0


def orthogonalize_matrices(matrices: Sequence[Tensor]) -> list[Tensor]:
    """Move each matrix's singular values toward 1.

    The iteration runs on the small Gram matrices, batched by size to save kernel launches.
    """
    wide = [matrix if len(matrix) <= matrix.shape[1] else matrix.T for matrix in matrices]
    factors = {}
    for size in {len(matrix) for matrix in wide}:
        grams = torch.stack([matrix @ matrix.T for matrix in wide if len(matrix) == size])
        factors[size] = iter(_compute_whitening_matrices(grams))
    results = [next(factors[len(matrix)]) @ matrix for matrix in wide]
    return [r if r.shape == matrix.shape else r.T for r, matrix in zip(results, matrices, strict=True)]


def _compute_whitening_matrices(grams: Tensor) -> Tensor:
    """Compute, from each Gram matrix, the product of its Newton-Schulz steps."""
    norms = grams.diagonal(dim1=1, dim2=2).sum(1).sqrt()[:, None, None] + 1e-12
    identity = torch.eye(grams.shape[1], device=grams.device)
    products, grams = identity / norms, grams / norms.square()
    a, b, c = NEWTON_SCHULZ_COEFFICIENTS
    for _ in range(NEWTON_SCHULZ_STEPS):
        factors = torch.baddbmm(grams, grams, grams, beta=b, alpha=c).add_(identity, alpha=a)
        products, grams = factors @ products, factors @ grams @ factors
    return products


def orthogonalize_kernels(kernels: Sequence[Tensor]) -> list[Tensor]:
    """Orthogonalize each kernel as a matrix with one row per output channel."""
    # With the input channels last, a channels-last kernel flattens without a copy.
    permuted = [kernel.movedim(1, -1) for kernel in kernels]
    matrices = orthogonalize_matrices([kernel.flatten(1) for kernel in permuted])
    return [m.reshape(kernel.shape).movedim(-1, 1) for m, kernel in zip(matrices, permuted, strict=True)]


class Muon(torch.optim.Optimizer):
    """Muon for convolutions. `torch.optim.Muon` takes only matrices, in bfloat16, which most CPUs emulate.

    Args:
        params: parameters or parameter groups.
        lr: Adam's learning rate. That of the kernels is `KERNEL_LR_FACTOR` times as high.
        weight_decay: decoupled weight decay of the kernels.
    """

    def __init__(self, params: ParamsT, lr: float, weight_decay: float = 0.0) -> None:
        super().__init__(params, {"lr": lr, "weight_decay": weight_decay})

    @torch.no_grad()
    def step(self, closure: Any = None) -> None:  # type: ignore[override]
        for group in self.param_groups:
            kernels: list[Tensor] = []
            others: list[Tensor] = []
            for parameter in (p for p in group["params"] if p.grad is not None):
                is_kernel = parameter.dim() > 2 and parameter.shape[1] > 1 and parameter.shape[2] > 1
                (kernels if is_kernel else others).append(parameter)
            if kernels:
                self._step_muon(kernels, KERNEL_LR_FACTOR * group["lr"], group["weight_decay"])
            self._step_adam(others, group["lr"])

    def _step_muon(self, kernels: list[Any], lr: float, weight_decay: float) -> None:
        for kernel in kernels:
            if not self.state[kernel]:
                self.state[kernel]["momentum"] = torch.zeros_like(kernel)
        gradients, momenta = [k.grad for k in kernels], [self.state[k]["momentum"] for k in kernels]
        torch._foreach_lerp_(momenta, gradients, 1 - MOMENTUM)
        updates = orthogonalize_kernels(torch._foreach_lerp(gradients, momenta, MOMENTUM))
        torch._foreach_mul_(kernels, 1 - lr * weight_decay)
        torch._foreach_sub_(kernels, updates, alpha=lr)

    def _step_adam(self, parameters: list[Any], lr: float) -> None:
        for parameter in parameters:
            if not self.state[parameter]:
                moments = {name: torch.zeros_like(parameter) for name in ("mean", "square")}
                self.state[parameter] = {**moments, "step": torch.tensor(0.0)}
        means, squares, steps = (
            [self.state[p][name] for p in parameters] for name in ("mean", "square", "step")
        )
        options: dict[str, Any] = {"amsgrad": False, "maximize": False, "weight_decay": 0.0, "eps": 1e-8}
        gradients = [parameter.grad for parameter in parameters]
        adam(parameters, gradients, means, squares, [], steps, beta1=0.9, beta2=0.99, lr=lr, **options)
