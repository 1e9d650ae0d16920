"""Groups near-duplicates, such as a video's frames, which must be held out together."""

import numpy as np

DUPLICATE_SIMILARITY, MIN_GROUPS_PER_CLASS = 0.9, 4


def group_near_duplicates(x: np.ndarray, class_count: int) -> np.ndarray:
    """Returns a group index for each of the (N, D) centered unit vectors `x`.

    Where whole classes are as compact as near-duplicates, each sample is its own group.
    """
    groups = np.minimum((x @ x.T > DUPLICATE_SIMILARITY).argmax(1), np.arange(len(x)))
    while (groups[groups] != groups).any():
        groups = groups[groups]
    groups = np.unique(groups, return_inverse=True)[1]
    return groups if groups.max() >= MIN_GROUPS_PER_CLASS * class_count else np.arange(len(x))
