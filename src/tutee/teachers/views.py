"""A teacher's outputs for the views of images."""

from collections.abc import Callable

import numpy as np

from tutee.data.inputs import Inputs


def with_views(
    outputs: np.ndarray,
    inputs: Inputs,
    rows: np.ndarray,
    views: int | None,
    ask: Callable[[Inputs, np.ndarray], np.ndarray],
) -> np.ndarray:
    """The teacher's outputs, followed by those for each further view of the images in `rows`."""
    if not views or views == 1:
        return outputs
    shown = (rows[:, None] + len(inputs) * np.arange(1, views)).ravel()
    outputs = np.concatenate([outputs, np.zeros(((views - 1) * len(outputs), outputs.shape[1]), np.float32)])
    outputs[shown] = ask(seen := inputs.take(shown), seen.keys())
    return outputs
