"""Prediction of the spine with windows that follow the column from a seed window."""

from collections.abc import Callable, Sequence

import numpy as np
import torch

from custom_components.inferers.column import MIN_FOREGROUND_VOXELS, locate_column
from custom_components.utils.boxes import Box, crop_with_padding, intersect_window
from custom_components.utils.scan import AIR_HU

#: Consecutive windows are shifted in turn to the front and to the back by this fraction of their size.
VIEW_SHIFT = 0.08
#: Once this many windows contain foreground, only seeds near the ends of the column are tried.
MIN_COLUMN_WINDOWS = 4


class ColumnTracker:
    """Blends the predictions of windows that are centered on the column.

    Args:
        image: the (1, x, y, z) RAS-oriented image in Hounsfield units.
        predictor: maps a (1, *roi_size) window to (4, *roi_size): the probability, and the offsets. They
            are blended on the device on which it returns them.
        roi_size: the window size.
        stride: the number of slices between consecutive windows. Every second window is mirrored.
    """

    def __init__(
        self,
        image: torch.Tensor,
        predictor: Callable[[torch.Tensor], torch.Tensor],
        roi_size: Sequence[int],
        stride: int,
    ) -> None:
        self.image, self.predictor, self.roi_size = image, predictor, np.array(roi_size)
        self.last_start = np.maximum(np.array(image.shape[1:]) - self.roi_size, 0)
        row_count = -(-self.last_start[2] // stride) + 1
        #: The first slice of each row of windows, and the column's axial center in the rows that contain it.
        self.rows = np.linspace(0, self.last_start[2], row_count).round().astype(int)
        self.centers: dict[int, np.ndarray] = {}
        self.windows: list[tuple[np.ndarray, torch.Tensor]] = []

    def track_from_seeds(self, seeds: Sequence[np.ndarray], exhaustive: bool = False) -> None:
        """Follow the column up and down from each window start in `seeds` whose row is not yet covered."""
        for seed in seeds:
            row, center = int(np.abs(self.rows - seed[2]).argmin()), seed[:2] + self.roi_size[:2] // 2
            if row in self.centers or not (exhaustive or self._may_continue_column(row, center)):
                continue
            start = np.array([*seed[:2], self.rows[row]])
            if (center := self._locate(self._predict_window(start, mirrored=False), start)) is not None:
                self._follow(row, 1, center)
                self._follow(row - 1, -1, self.centers.get(row, center))

    def blend_windows(self) -> tuple[Box, torch.Tensor]:
        """Return the box that the windows cover, and their weighted mean in it. There must be a window."""
        starts = np.array([start for start, _ in self.windows])
        origin, stop = starts.min(0), np.minimum(starts.max(0) + self.roi_size, self.image.shape[1:])
        x, y, z = (torch.hann_window(size + 2, periodic=False)[1:-1] + 0.02 for size in self.roi_size)
        weights = (x[:, None, None] * y[:, None] * z).to(self.windows[0][1].device)
        total = weights.new_zeros(5, *(stop - origin).tolist())
        for start, output in self.windows:
            box, window_box = intersect_window(total.shape[1:], start - origin, self.roi_size)
            total[:4, *box].addcmul_(output[:, *window_box], weights[window_box])
            total[4][box] += weights[window_box]
        return tuple(map(slice, origin, stop)), total[:4].div_(total[4].clamp_(min=1e-9))

    def _may_continue_column(self, row: int, center: np.ndarray) -> bool:
        if len(self.centers) < min(MIN_COLUMN_WINDOWS, len(self.rows)):
            return True
        nearest = min(self.centers, key=lambda other: abs(other - row))
        distance = np.abs([*(center - self.centers[nearest]), self.rows[row] - self.rows[nearest]])
        return bool((distance <= self.roi_size * (0.5, 0.5, 1.25)).all())

    def _follow(self, row: int, direction: int, center: np.ndarray) -> None:
        while 0 <= row < len(self.rows) and row not in self.centers:
            # A scan of one row gets both views there.
            for view in (row % 2,) if len(self.rows) > 1 else (0, 1):
                shift = (0, round((1 - 2 * view) * VIEW_SHIFT * self.roi_size[1]))
                corner = np.clip(center + shift - self.roi_size[:2] // 2, 0, self.last_start[:2])
                start = np.array([*corner, self.rows[row]])
                output = self._predict_window(start, mirrored=bool(view))
                if (located := self._locate(output, start)) is None:
                    return
                self.windows.append((start, output))
                self.centers[row] = center = located
            row += direction

    def _predict_window(self, start: np.ndarray, mirrored: bool) -> torch.Tensor:
        window = torch.from_numpy(crop_with_padding(self.image.numpy(), start, self.roi_size, AIR_HU)).float()
        if not mirrored:
            return self.predictor(window)
        width = min(self.image.shape[1], self.roi_size[0])  # the padding stays at the end of the axis
        window[:, :width] = window[:, :width].flip(1)
        output = self.predictor(window)
        output[:, :width] = output[:, :width].flip(1)
        output[1] *= -1
        return output

    def _locate(self, output: torch.Tensor, start: np.ndarray) -> np.ndarray | None:
        """Return the axial center of the foreground, halfway between its centroid and its midrange."""
        counts = (output[0] > 0.5).sum(2).cpu().numpy()
        if counts.sum() < 3 * MIN_FOREGROUND_VOXELS:
            return None
        center = locate_column(counts, self.roi_size[0] // 2)
        if center is not None:  # the centroid lies in the body, far from the tip of the spinous process
            extent = np.searchsorted(counts.sum(0).cumsum() / counts.sum(), (0.01, 0.99))
            center = np.add(start[:2], (center[0], round((center[1] + extent.mean()) / 2)))
        return center
