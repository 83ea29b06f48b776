"""Cannot be imported without Triton, although the model wants only the settings from it."""

from types import SimpleNamespace

import triton


class BlockSparseParams(SimpleNamespace):
    @classmethod
    def from_config(cls, config):
        return cls(**{k: v for k, v in vars(config).items() if k.startswith("blocksparse_")})


@triton.jit
def kernel(q, k, v, scale):
    """Would run on a GPU."""
