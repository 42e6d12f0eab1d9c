"""The connected components of a mask, and a search for those near the kept ones."""

from collections.abc import Callable, Iterator

import cc3d
import numpy as np
from scipy.spatial import KDTree

from custom_components.utils.boxes import Box


class ConnectedComponents:
    """The 26-connected components of a mask, as a list of voxels.

    Attributes:
        voxels: (n, 3) indices.
        ids: (n,) the component of each voxel.
        volumes_ml: the volume of each component.
        kept: whether each component is kept; initially all False.
    """

    def __init__(self, mask: np.ndarray, spacing: np.ndarray) -> None:
        self.mask, self.spacing = mask, spacing
        self.voxels = np.stack(find_voxels(mask), axis=1)
        self.ids = cc3d.connected_components(mask)[tuple(self.voxels.T)].astype(np.intp) - 1
        self.volumes_ml = np.bincount(self.ids) * spacing.prod() / 1000
        self.kept = np.zeros(len(self.volumes_ml), bool)

    def compute_means(self, values: np.ndarray) -> np.ndarray:
        """Return each component's mean of `values`, which has one element for each voxel."""
        return np.bincount(self.ids, values) / np.bincount(self.ids)

    def estimate_fractions(
        self, tested: np.ndarray, predicate: Callable[[np.ndarray, np.ndarray], bool], box: Box
    ) -> np.ndarray:
        """Return the fraction of each `tested` component in which `predicate(point, spacing)` holds; else 0.

        It samples nine voxels of each. `point` indexes the scan, of which `mask` covers `box`.
        """
        result, order = np.zeros(len(tested)), np.argsort(self.ids, kind="stable")
        offsets = np.r_[0, np.bincount(self.ids).cumsum()]
        for index in np.flatnonzero(tested):
            samples = order[np.linspace(offsets[index], offsets[index + 1] - 1, 9).astype(int)]
            points = self.voxels[samples] + [side.start for side in box]
            result[index] = np.mean([predicate(point, self.spacing) for point in points])
        return result

    def iterate_candidates(self, radii_mm: np.ndarray) -> Iterator[tuple[int, np.ndarray, np.ndarray]]:
        """Yield each component within its radius of a kept one, with the closest voxel of both.

        The caller updates `kept`. The search then continues from the newly kept components.
        """
        frontier = self.kept.copy()
        while frontier.any():
            ends, starts = self.voxels[frontier[self.ids]], np.flatnonzero(~self.kept[self.ids])
            starts = starts[radii_mm[self.ids[starts]] > 0]
            tree = KDTree(ends * self.spacing, balanced_tree=False, compact_nodes=False)
            gaps, nearest = tree.query(
                self.voxels[starts] * self.spacing, distance_upper_bound=radii_mm.max()
            )
            previous, order = self.kept.copy(), np.argsort(gaps, kind="stable")
            for closest in order[np.unique(self.ids[starts[order]], return_index=True)[1]]:
                component = self.ids[starts[closest]]
                if gaps[closest] <= radii_mm[component]:
                    yield component, self.voxels[starts[closest]], ends[nearest[closest]]
            frontier = self.kept & ~previous

    def keep_neighbors(self, radii_mm: np.ndarray) -> None:
        """Keep each component within its radius of a kept one, transitively."""
        for index, _, _ in self.iterate_candidates(radii_mm):
            self.kept[index] = True

    def remove_rejected(self) -> np.ndarray:
        """Clear the components that are not kept, in place, and return the mask."""
        self.mask[tuple(self.voxels[~self.kept[self.ids]].T)] = False
        return self.mask


def find_voxels(mask: np.ndarray) -> tuple[np.ndarray, ...]:
    """Like `np.nonzero`, but in Fortran order, and several times faster for an array in that order."""
    return np.unravel_index(np.flatnonzero(mask.T.astype(bool, order="C", copy=False)), mask.shape, order="F")
