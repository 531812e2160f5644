"""Best-fit decreasing, worked out on the histogram of lengths, so that only the sort takes time for each sample."""

import bisect

import numpy as np

# Rows that are alike: how many there are, and each of their slots' sample in the first of them and stride to the next.
_Rows = tuple[int, list[tuple[int, int]]]


def best_fit(lengths: np.ndarray, capacity: int) -> tuple[np.ndarray, np.ndarray]:
    """Each sample, longest first, goes to the fullest row with room for it. Lengths run from 1 to `capacity`.

    Row r holds the samples `order[edges[r] : edges[r + 1]]`. Samples of one length are taken in their given order, and
    the lengths in each row don't depend on that order.
    """
    lengths = np.asarray(lengths).astype(np.min_scalar_type(capacity))
    longest_first = (capacity - lengths).argsort(kind="stable")
    places, sizes = [np.empty(0, np.int64)], [np.zeros(1, np.int64)]
    for count, slots in _fill(*np.unique(lengths, return_counts=True), capacity):
        firsts, strides = np.array(slots).T
        places.append((firsts + strides * np.arange(count)[:, None]).reshape(-1))
        sizes.append(np.full(count, len(slots)))
    return longest_first[np.concatenate(places)], np.concatenate(sizes).cumsum()


def _fill(lengths: np.ndarray, counts: np.ndarray, capacity: int) -> list[_Rows]:
    """A sample is named by its place among all of them, longest first."""
    by_room: dict[int, list[_Rows]] = {}
    rooms: list[int] = []
    place = 0

    def keep(room: int, rows: _Rows) -> None:
        if room not in by_room:
            bisect.insort(rooms, room)
        by_room.setdefault(room, []).append(rows)

    for length, left in zip(lengths[::-1].tolist(), counts[::-1].tolist(), strict=True):
        while left:
            if (index := bisect.bisect_left(rooms, length)) == len(rooms):
                room, (count, slots) = capacity, (left, list[tuple[int, int]]())
            else:
                count, slots = by_room[room := rooms[index]].pop()
                if not by_room[room]:
                    del by_room[room], rooms[index]
            # A row that takes one is then the fullest, so it takes as many as fit.
            each = min(room // length, left)
            filled = min(count, left // each)
            keep(room - each * length, (filled, slots + [(place + slot, each) for slot in range(each)]))
            if slots and filled < count:
                keep(room, (count - filled, [(first + filled * stride, stride) for first, stride in slots]))
            place, left = place + filled * each, left - filled * each
    return [rows for room in rooms for rows in by_room[room]]
