import torch

from monai_ext.engines.muon import orthogonalize_matrices


def test_orthogonalize_matrices_keeps_singular_vectors():
    torch.manual_seed(0)
    sizes = {(16, 432): 1, (64, 27): 1, (16, 144): 1e-6, (90, 16): 1e3}
    gradients = [size * torch.randn(shape) * torch.logspace(0, -1, shape[1]) for shape, size in sizes.items()]
    for gradient, update in zip(gradients, orthogonalize_matrices(gradients), strict=True):
        left, _, right = torch.linalg.svd(gradient, full_matrices=False)
        in_basis = left.T @ update @ right.T
        assert in_basis.diag().min() > 0.6 and in_basis.diag().max() < 1.25
        assert (in_basis - in_basis.diag().diag()).abs().max() < 0.01
