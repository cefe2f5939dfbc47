"""Telling that two groups need the same kernel, so that a model's repeated layers are written once."""

from __future__ import annotations

from collections.abc import Hashable

from ulpine.engine.groups import Group, Schedule
from ulpine.engine.ir.scalar import Apply, Inside, Literal, Load, Position, Scalar
from ulpine.engine.ir.tensor import Contraction, Procedure, Reduction, Tensor


def likeness(group: Group, schedule: Schedule) -> tuple[Hashable, list[Tensor]] | None:
    """All that a generator can see of a group, and the group's tensors in the order in which that names them.

    None if there is more to it: a procedure's body, or a check, which names its node.
    """
    members = sorted(group.members, key=lambda tensor: tensor.serial)
    tensors = list(dict.fromkeys([*members, *(source for member in members for source in member.sources)]))
    number = {tensor: place for place, tensor in enumerate(tensors)}
    strides = schedule.layouts.strides
    facts: list[Hashable] = [(type(tensor), tensor.shape, tensor.dtype, strides[tensor]) for tensor in tensors]
    for member in members:
        place = {part: index for index, part in enumerate(member.parts)}
        formula = tuple([_fact(part, place, number) for part in member.parts])
        if None in formula or isinstance(member, Procedure):
            return None
        facts.append((formula, member in schedule.stored, member in schedule.inlined))
        if isinstance(member, Reduction):
            facts.append((member.source.shape, member.over, member.combine, member.identity))
        elif isinstance(member, Contraction):
            facts.append(member.left.shape)
    stages = [stage for part in (group, *group.siblings) for stage in part.stages]
    if attention := group.attention:
        facts.append((number[attention.scores], attention.forgiving))
        stages += attention.scoring.stages
    facts += [(number[stage.tensor], stage.point) for stage in stages]
    return tuple(facts), tensors


def _fact(part: Scalar, place: dict[Scalar, int], number: dict[Tensor, int]) -> Hashable:
    match part:
        case Apply():
            return part.kind, part.form, *[place[operand] for operand in part.operands]
        case Load():
            return number[part.tensor], part.point
        case Literal():
            return part.kind, repr(part.value)  # which tells 0.0 from -0.0
        case Inside():
            return part.at, part.size
        case Position():
            return part.at
    return None
