"""Finds grid points near given weights, where a matrix says how costly each direction is.

The first pass is GPTQ (Frantar et al., 2022): the inputs are taken one at a time, and the weights of those that are
left make up for each one's rounding. It is written here with one Cholesky factor of the matrix, and no inverse.
"""

from collections.abc import Callable

import torch
from torch import Tensor

# Rounds the weights of one input, as (groups, outputs). It is told the input's place in the order.
Rounder = Callable[[Tensor, int], Tensor]

_BLOCK = 128


def factorized(matrix: Tensor) -> Tensor:
    """The upper Cholesky factor. Where rounding has left a finite `matrix` short of definite, its diagonal grows."""
    for growth in (0.01, 0.1, 1.0, 10.0):
        factor: Tensor
        factor, failed = torch.linalg.cholesky_ex(matrix, upper=True)
        if not failed.any():
            return factor
        diagonal = matrix.diagonal(dim1=1, dim2=2)
        diagonal += growth * diagonal.abs().mean(1, keepdim=True)
    return matrix.diagonal(dim1=1, dim2=2).abs().sqrt().diag_embed()


def nearest_in_turn(target: Tensor, factor: Tensor, rounded: Rounder) -> Tensor:
    """From the last input to the first. `target` is (groups, inputs, outputs); `factor` is upper triangular."""
    feedback = factor / factor.diagonal(dim1=1, dim2=2)[..., None]
    result, errors = torch.empty_like(target), torch.zeros_like(target)
    for start in reversed(range(0, target.shape[1], _BLOCK)):
        end = min(start + _BLOCK, target.shape[1])
        wanted = torch.baddbmm(target[:, start:end], feedback[:, start:end, end:], errors[:, end:])
        for index in reversed(range(start, end)):
            within = feedback[:, index : index + 1, index + 1 : end] @ errors[:, index + 1 : end]
            result[:, index] = value = rounded(wanted[:, index - start] + within[:, 0], index)
            errors[:, index] = target[:, index] - value
    return result


def refine(result: Tensor, target: Tensor, matrix: Tensor, rounded: Rounder) -> None:
    """One round of coordinate descent, in place: each input's weights move to their best points, given all others."""
    pull = matrix / matrix.diagonal(dim1=1, dim2=2)[..., None]
    for start in reversed(range(0, target.shape[1], _BLOCK)):
        end = min(start + _BLOCK, target.shape[1])
        wanted = torch.baddbmm(result[:, start:end], pull[:, start:end], target - result)
        moves = torch.zeros_like(wanted)
        for index in reversed(range(start, end)):
            within = pull[:, index : index + 1, start:end] @ moves
            value = rounded(wanted[:, index - start] - within[:, 0], index)
            moves[:, index - start] = value - result[:, index]
            result[:, index] = value


def cost(result: Tensor, target: Tensor, matrix: Tensor) -> Tensor:
    """For each output, as (groups, outputs)."""
    error = result - target
    return (error * (matrix @ error)).sum(1)
