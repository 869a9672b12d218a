"""Which tensors are kept in RGBA images, and in what shape."""

import math
from dataclasses import dataclass

from tilewright import DType
from tilewright.plugin.ir import Texture
from tilewright_opencl.api import OpenCLTarget


@dataclass(frozen=True, kw_only=True)
class AdrenoTarget(OpenCLTarget):
    def texture_for(self, shape: tuple[int, ...], dtype: DType) -> Texture | None:
        """The image to keep a tensor in, or None if it must be a buffer.

        The leading axes become the rows and the others the columns, and the cut between them is as late as the limits
        allow. For NCHW4c the first choice is a row of the image for each row of the map, so that the texture cache
        holds neighbouring pixels.
        """
        if dtype not in self.image_dtypes:
            return None
        cuts = (Texture(math.prod(shape[:n]), math.prod(shape[n:]) // 4) for n in reversed(range(len(shape))))
        fitting = [cut for cut in cuts if cut.rows <= self.image_limit[0] and cut.columns <= self.image_limit[1]]
        return next((cut for cut in fitting if cut.columns > 1), next(iter(fitting), None))
