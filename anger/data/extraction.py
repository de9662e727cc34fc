"""Filling the feature cache in parallel."""

import threading
from collections.abc import Sequence
from concurrent.futures import ThreadPoolExecutor

from tqdm import tqdm

from anger.data.store import FeatureStore
from anger.data.variants import AudioVariant
from anger.parallel import parallel_map


def fill_shards(
    store: FeatureStore,
    shards: Sequence[slice],
    variants: Sequence[AudioVariant],
    show_progress: bool,
) -> None:
    """Call `store.fill_shard` for each of `shards`. An interrupt skips those not yet started."""
    bar = tqdm(shards, "features", leave=False, disable=None if show_progress else True)
    is_stopped = threading.Event()

    def fill_shard(shard: slice) -> None:
        if not is_stopped.is_set():
            store.fill_shard(shard, variants)
            bar.update()

    # Never on the main thread: PyAV would take a signal handler's exception for end of file.
    with bar, ThreadPoolExecutor(1) as executor:
        try:
            # In parallel even with a GPU: decoding and the channel run on the CPU.
            executor.submit(parallel_map, fill_shard, shards).result()
        finally:
            is_stopped.set()
