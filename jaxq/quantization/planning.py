"""From the arguments of `quantize` and `from_codes` to the static description of a tensor."""

import dataclasses
from typing import Any, Literal

from jaxq.codes import checks
from jaxq.codes.formats import (
    BlockFormat,
    FloatFormat,
    FormatLike,
    SuperGroupSize,
    TableFormat,
    get_element,
    get_format,
    get_scale_format,
    super_run,
)
from jaxq.tensors.layout import Layout
from jaxq.tensors.scaling import Scaling

GroupSize = int | tuple[int, int] | Literal["channel", "tensor"]

_SUPER_GROUP_SIZE = 256


@dataclasses.dataclass(frozen=True)
class Plan:
    """A tensor's layout and scaling.

    Attributes:
        shared: Whether the whole tensor has one scale.
        super_shared: Whether it has one entry on the second level.
    """

    layout: Layout
    scaling: Scaling
    shared: bool
    two_level: bool
    super_shared: bool


def make_plan(
    shape: tuple[int, ...],
    format: FormatLike,
    axis: int | None,
    group_size: GroupSize | None,
    scale_format: FormatLike | None,
    super_group_size: SuperGroupSize | None,
    given: tuple[Any, ...],
    super_scale: Any,
) -> Plan:
    """Check and complete the arguments. `given` is the caller's scale, and what goes with it."""
    format, element = get_format(format), get_element(format)
    if isinstance(element, FloatFormat) and not (element.signed and element.subnormals):
        raise ValueError(f"format={element.name!r} has no zero or no sign; use 'float8_e4m3fn'")
    axis = grouped_axis(shape, axis, group_size)
    scale = None if given[0] is None else checks.as_array(given[0])
    block = format if isinstance(format, BlockFormat) else None
    if block:
        if scale_format is not None or super_group_size is not None:
            raise ValueError(
                f"{block.name} fixes scale_format and super_group_size; leave them out, or pass "
                f"format={element.name!r}"
            )
        group_size = block.group_size if group_size is None else group_size
        scale_format, super_group_size = block.scale_format, block.super_group_size
        if scale is not None and super_group_size and super_scale is None:
            assert block.scale_format is not None
            if not checks.holds_codes(scale, block.scale_format):
                # Whole scales cannot be split into two levels without rounding them.
                block = scale_format = super_group_size = None
    elif super_scale is not None:
        if super_group_size is None:
            super_group_size = _implied_size(shape, axis, (super_scale,)) or _SUPER_GROUP_SIZE
        if scale_format is None and scale is not None and scale.dtype.itemsize == 1:
            scale_format = scale.dtype
    elif scale is not None and super_group_size is not None:
        raise ValueError("a given scale under super_group_size needs super_scale; pass both")
    if super_scale is not None and super_group_size is None:
        raise ValueError(f"{format.name} has one level of scales; leave super_scale out")
    scale_format = get_scale_format(element, scale_format, super_group_size)

    if group_size is None and scale is not None:
        group_size = _implied_size(shape, axis, given)
    if group_size is None and isinstance(element, TableFormat):
        group_size = element.group_size
    if group_size is None:
        group_size = 32 if element.bits < 8 or scale_format else "channel"
    size, columns = _group_shape(shape, axis, group_size)
    layout = Layout.for_shape(shape, element, axis, size)
    run = 1
    if super_group_size is not None:
        run = max(min(super_run(super_group_size, size) or layout.groups, layout.groups), 1)
    spare = shape[-3 - axis] % columns if columns else 0
    scaling = Scaling(scale_format, run, columns, spare, block)
    shared = group_size == "tensor"
    two_level = super_group_size is not None
    return Plan(layout, scaling, shared, two_level, shared or super_group_size == "tensor")


def grouped_axis(shape: tuple[int, ...], axis: int | None, group_size: GroupSize | None) -> int:
    """The grouped axis, counted from the end."""
    if axis is None and isinstance(group_size, tuple) and group_size[:1] == (1,):
        axis = -1  # Packing single codes would waste most of each word.
    rank = len(shape)
    if rank == 0:
        raise ValueError("a scalar has no axis to quantize along; reshape it to (1,)")
    axis = max(-2, -rank) if axis is None else checks.integer(axis, "axis")
    if not -rank <= axis < rank:
        raise ValueError(
            f"axis={axis} is out of range for shape {shape}; use {-rank} to {rank - 1}"
        )
    return axis % rank - rank


def _implied_size(
    shape: tuple[int, ...], axis: int, given: tuple[Any, ...]
) -> Literal["channel", "tensor"] | None:
    parts = [checks.as_array(part) for part in given if part is not None]
    if all(part.size == 1 for part in parts):
        return "tensor"
    if all(part.ndim < len(shape) or part.shape[axis] == 1 for part in parts):
        return "channel"
    return None


def _group_shape(shape: tuple[int, ...], axis: int, group_size: Any) -> tuple[int, int | None]:
    """A group's length along `axis`, and along the other axis if it is a 2-D block."""
    if isinstance(group_size, str):
        checks.choice(group_size, "group_size", ("channel", "tensor"))
        return max(shape[axis], 1), None
    is_block = isinstance(group_size, tuple | list)
    sizes = [checks.integer(n, "group_size") for n in (group_size if is_block else [group_size])]
    if min(sizes, default=1) < 1:
        raise ValueError(f"group_size={group_size} is below 1; use a length, 'channel' or 'tensor'")
    if not is_block:
        return sizes[0], None
    if len(sizes) != 2 or len(shape) < 2 or axis < -2:
        raise ValueError(
            f"group_size={group_size} does not fit shape {shape} with axis={axis}; a 2-D block is "
            "(rows, columns) over the last two axes, and axis must be one of them"
        )
    return sizes[axis], max(min(sizes[-3 - axis], shape[-3 - axis]), 1)
