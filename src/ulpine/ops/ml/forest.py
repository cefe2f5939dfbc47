"""An ensemble of decision trees as arrays, read from either of ONNX's two encodings, and the walk through it."""

from __future__ import annotations

from dataclasses import dataclass
from weakref import WeakKeyDictionary

import numpy as np

from ulpine.numerics.formats import Array
from ulpine.ops.node import Node

# In the order of TreeEnsemble's numbers for them, which has none for a leaf.
MODES = ("BRANCH_LEQ", "BRANCH_LT", "BRANCH_GTE", "BRANCH_GT", "BRANCH_EQ", "BRANCH_NEQ", "BRANCH_MEMBER", "LEAF")
UNEQUAL, _MEMBER, _LEAF = 5, 6, 7
# Whether each mode takes the true branch for a feature that is below, at or above the threshold.
_TAKEN = np.array([[1, 1, 0], [1, 0, 0], [0, 1, 1], [0, 0, 1], [0, 1, 0], [1, 0, 1], [0, 0, 0]], bool)


@dataclass(frozen=True)
class Forest:
    roots: Array
    # One entry for each node, leaves included.
    mode: Array
    feature: Array
    threshold: Array
    children: Array  # (2, nodes): the false branch, then the true one
    missing_is_true: Array
    members: Array  # (2, members): a node with BRANCH_MEMBER, and one value of its set
    # One entry for each weight, in the order of their leaves.
    leaf: Array
    target: Array
    weight: Array

    def leaves(self, x: Array, error: Array | None = None) -> tuple[Array, Array]:
        """Each leaf that a row of `x` reaches, or could if it were off by `error`.

        The first array says whose leaf it is, as the row times the number of trees, plus the tree.
        """
        walker, node = np.arange(len(x) * len(self.roots)), np.tile(self.roots, len(x))
        found = [(walker[:0], node[:0])]
        for _ in range(len(self.mode) + 1):
            arrived = self.mode[node] == _LEAF
            found.append((walker[arrived], node[arrived]))
            walker, node = walker[~arrived], node[~arrived]
            if not node.size:
                walkers, leaves = zip(*found, strict=True)
                return np.concatenate(walkers), np.concatenate(leaves)
            where = walker // len(self.roots), self.feature[node]
            taken = self._taken(node, x[where]).astype(np.intp)
            if error is None:
                node = self.children[taken, node]
                continue
            near = self._is_near(node, x[where], error[where])
            own, other = (walker * len(self.mode) + self.children[side, node] for side in (taken, 1 - taken))
            walker, node = np.divmod(np.union1d(own, other[near]), len(self.mode))
        raise ValueError("the nodes of a tree form a cycle")

    def _taken(self, node: Array, value: Array) -> Array:
        threshold = self.threshold[node]
        taken = _TAKEN[self.mode[node], np.add(value >= threshold, value > threshold, dtype=np.intp)]
        if (in_set := self.mode[node] == _MEMBER).any():
            taken[in_set] = np.isin(_paired(node[in_set], value[in_set]), _paired(*self.members))
        return np.where(np.isnan(value), self.missing_is_true[node], taken)

    def _is_near(self, node: Array, value: Array, error: Array) -> Array:
        """Where the other branch is within reach. A set may have a member anywhere."""
        within = (np.abs(value - self.threshold[node]) <= error) | (self.mode[node] == _MEMBER) | np.isinf(error)
        return np.asarray(within & (error > 0))

    def weights_at(self, leaves: Array) -> tuple[Array, Array]:
        """For each weight of these leaves: which of them it belongs to, and its own place in `target` and `weight`."""
        first, end = np.searchsorted(self.leaf, [leaves, leaves + 1])
        counts = end - first
        owner = np.repeat(np.arange(len(leaves)), counts)
        return owner, np.arange(len(owner)) + (end - counts.cumsum())[owner]


def _paired(first: Array, second: Array) -> Array:
    """Pairs of numbers as complex ones, which NumPy can sort and match."""
    return np.stack([first, second], -1).astype(np.float64).view(np.complex128)[:, 0]


_READ: WeakKeyDictionary[Node, Forest] = WeakKeyDictionary()


def forest_of(node: Node) -> Forest:
    """Read once for each node: the attributes of a large ensemble are lists of millions."""
    if node not in _READ:
        _READ[node] = _by_position(node) if node.op == "TreeEnsemble" else _by_id(node)
    return _READ[node]


def numbers(node: Node, name: str) -> Array:
    """A list of floats, which may be given as a tensor instead. Empty if it is omitted."""
    return np.asarray(node.attrs.get(f"{name}_as_tensor", node.attrs.get(name, ())), np.float64).ravel()


def _column(node: Node, name: str, length: int, default: int | None = None) -> Array:
    given = np.asarray(node.attrs.get(name, ()), np.int64).ravel()
    if not given.size and default is not None:
        return np.full(length, default)
    if len(given) != length or (given < 0).any():
        raise ValueError(f"`{name}` must hold {length} numbers, none of them negative")
    return given


def _by_id(node: Node) -> Forest:
    """TreeEnsembleClassifier and TreeEnsembleRegressor name a node by its tree and by a number within that."""
    numbered = {name: number for number, name in enumerate(MODES) if number != _MEMBER}
    mode = np.array([numbered[name] for name in node.attrs["nodes_modes"]], np.intp)
    tree, is_branch = _column(node, "nodes_treeids", len(mode)), mode != _LEAF
    keys = _paired(tree, _column(node, "nodes_nodeids", len(mode)))
    order = np.argsort(keys)

    def places(trees: Array, ids: Array) -> Array:
        wanted = _paired(trees, ids)
        found = order[np.searchsorted(keys[order], wanted).clip(max=len(order) - 1)]
        if (keys[found] != wanted).any():
            raise ValueError("a branch or a weight names a node that its tree lacks")
        return np.asarray(found)

    # What a leaf has in place of a feature and of children means nothing.
    feature, *sides = (
        np.where(is_branch, node.attrs[f"nodes_{name}ids"], 0) for name in ("feature", "falsenode", "truenode")
    )
    children = np.zeros((2, len(mode)), np.intp)
    children[:, is_branch] = [places(tree[is_branch], side[is_branch]) for side in sides]
    prefix = "class" if node.op == "TreeEnsembleClassifier" else "target"
    weight = numbers(node, f"{prefix}_weights")
    leaf = places(*(_column(node, f"{prefix}_{name}ids", len(weight)) for name in ("tree", "node")))
    by_leaf = np.argsort(leaf, kind="stable")
    return Forest(
        roots=np.unique(tree, return_index=True)[1],  # the first node of each tree
        mode=mode,
        feature=feature,
        threshold=numbers(node, "nodes_values"),
        children=children,
        missing_is_true=_column(node, "nodes_missing_value_tracks_true", len(mode), 0) != 0,
        members=np.zeros((2, 0)),
        leaf=leaf[by_leaf],
        target=_column(node, f"{prefix}_ids", len(weight))[by_leaf],
        weight=weight[by_leaf],
    )


def _by_position(node: Node) -> Forest:
    """TreeEnsemble lists branches and leaves apart. Here the leaves follow the branches."""
    threshold, weight = numbers(node, "nodes_splits"), numbers(node, "leaf_weights")
    branches, mode = len(threshold), _column(node, "nodes_modes", len(threshold))
    if (mode >= _LEAF).any():
        raise ValueError(f"{mode.max()} is no mode of a node")

    def children(side: str) -> Array:
        is_leaf = _column(node, f"nodes_{side}leafs", branches) != 0
        return np.asarray(_column(node, f"nodes_{side}nodeids", branches) + branches * is_leaf)

    values = numbers(node, "membership_values")
    is_end = np.isnan(values)  # of one node's set
    return Forest(
        roots=np.asarray(node.attrs["tree_roots"], np.intp),
        mode=np.concatenate([mode, np.full(len(weight), _LEAF)]),
        feature=_column(node, "nodes_featureids", branches),
        threshold=threshold,
        children=np.stack([children("false"), children("true")]),
        missing_is_true=_column(node, "nodes_missing_value_tracks_true", branches, 0) != 0,
        members=np.stack([np.flatnonzero(mode == _MEMBER)[is_end.cumsum()[~is_end]], values[~is_end]]),
        leaf=branches + np.arange(len(weight)),
        target=_column(node, "leaf_targetids", len(weight)),
        weight=weight,
    )
