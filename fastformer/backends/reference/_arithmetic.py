"""What the plain formulas share."""

import torch
import torch.nn.functional as F
from torch import Tensor


def widen(tensor: Tensor) -> Tensor:
    return tensor.to(torch.promote_types(tensor.dtype, torch.float32))


def dropout(tensor: Tensor, dropout_p: float) -> Tensor:
    # torch draws in memory order, and the mask must depend on the position alone.
    return F.dropout(tensor.contiguous(), dropout_p) if dropout_p else tensor
