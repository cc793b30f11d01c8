"""Which elements are judged, and which are listed. As in Tensile, they are numbered in memory order."""

import math
from dataclasses import dataclass
from typing import Annotated, Self

import numpy as np
from pydantic import Field, StrictInt

from ulpwatch.inputs.generators import prime_from
from ulpwatch.tensors.compared import lazy_gather
from ulpwatch.tensors.dtypes import Array, Index
from ulpwatch.tensors.layout import Layout
from ulpwatch.validation import Model


class Selection(Model):
    """The options of a comparison that choose the elements to judge and to list."""

    elements_to_validate: Annotated[StrictInt, Field(ge=-(2**63), lt=2**63)] = -1
    print_valids: bool = False
    print_max: Annotated[StrictInt, Field(ge=-1, lt=2**63)] | None = None

    @property
    def wants_listing(self) -> bool:
        return self.print_valids or self.print_max is not None


EVERY_ELEMENT = Selection.model_construct()


@dataclass(frozen=True)
class Sample:
    """Every `step`-th element. `index` is None where that is all of them."""

    layout: Layout
    step: int
    index: Index | None

    @classmethod
    def of(cls, layout: Layout, wanted: int) -> Self:
        size = math.prod(layout.shape)
        if wanted < 0 or wanted >= size:
            return cls(layout, 1, None)
        if wanted == 0:
            return cls(layout, 0, (np.empty(0, np.intp),) * len(layout.shape))
        step = prime_from(layout.allocated // wanted)

        def along(axis: int) -> Array:
            return lazy_gather(-(-size // step), lambda numbers: layout.coordinates(numbers * step)[axis])

        return cls(layout, step, tuple(map(along, range(len(layout.shape)))))
