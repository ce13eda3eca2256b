"""What only newer versions of torch can do."""

import pytest
import torch

SHOWS_SAVED_TENSORS = hasattr(torch.ones(1, requires_grad=True).exp().grad_fn._raw_saved_result, "unpack_hook")
needs_saved_tensors = pytest.mark.skipif(not SHOWS_SAVED_TENSORS, reason="this torch does not show saved tensors")
