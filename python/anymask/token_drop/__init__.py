"""Random layer-wise token dropping (random-LTD, arXiv 2211.11586).

`RandomTokenDrop` does it all for one layer. To attend among kept tokens yourself, use `mask.select(kept, length)`,
which needs no dense mask. `crop_mask` and `slice_mask` are for code that needs a mask tensor.
"""

from ._functions import crop_mask, gather, sample, scatter, slice_mask
from ._layer import KeepSchedule, RandomTokenDrop

__all__ = ["KeepSchedule", "RandomTokenDrop", "crop_mask", "gather", "sample", "scatter", "slice_mask"]
