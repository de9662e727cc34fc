"""Runs the library's two steps of a live call, segmentation and scoring, off the event loop."""

import asyncio
import time
from dataclasses import dataclass

from anger.inference.results import Turn
from anger.inference.stream import Stream, score_streams
from anger.server.batch_queue import BatchQueue

_LAG_SAMPLE_SECONDS = 0.1
_LAG_SMOOTHING = 0.1  # the weight of a new sample


@dataclass(frozen=True, slots=True)
class Block:
    """The next audio of `stream`, with the far side's audio if there is any."""

    stream: Stream
    audio: bytes
    reference: bytes | None = None
    is_final: bool = False


class Pipeline:
    """The threads that all live calls share. Create it in the event loop.

    Args:
        thread_count: The number of scoring threads. Segmentation holds the GIL, so it has one.

    Attributes:
        lag_seconds: The moving average of the time that audio waits for a thread.
    """

    def __init__(self, thread_count: int) -> None:
        self._segmentation_queue: BatchQueue[Block, list[Turn]] = BatchQueue(_append_blocks, 1)
        self._scoring_queue: BatchQueue[Stream, list[Turn]] = BatchQueue(_score_batch, thread_count)
        self._lag_task = asyncio.create_task(self._monitor_lag())
        self.lag_seconds = 0.0

    async def process_block(self, block: Block, due_time: float) -> list[Turn]:
        """Return the turns that `block` finishes. Blocks with an earlier `due_time` go first."""
        turns = await self._segmentation_queue.submit_item(block, due_time)
        if not block.stream.needs_scoring:
            return turns
        return await self._scoring_queue.submit_item(block.stream, due_time)

    def close(self) -> None:
        """End the threads."""
        self._lag_task.cancel()
        self._segmentation_queue.close()
        self._scoring_queue.close()

    async def _monitor_lag(self) -> None:
        while True:
            wake_time = time.monotonic() + _LAG_SAMPLE_SECONDS
            await asyncio.sleep(_LAG_SAMPLE_SECONDS)
            queue_lag = max(self._segmentation_queue.lag_seconds, self._scoring_queue.lag_seconds)
            lag = max(queue_lag, time.monotonic() - wake_time)
            self.lag_seconds += _LAG_SMOOTHING * (lag - self.lag_seconds)


def _append_blocks(blocks: list[Block]) -> list[list[Turn] | Exception]:
    return [_append_block(block) for block in blocks]


def _append_block(block: Block) -> list[Turn] | Exception:
    """Append `block`, and update the verdict at once if that does not need the model."""
    stream = block.stream
    try:
        if block.is_final:
            stream.end()
        else:
            stream.append(block.audio, block.reference)
        if stream.needs_scoring and not stream.pending_seconds:
            return score_streams([stream])[0]
        return []
    except Exception as error:
        return error


def _score_batch(streams: list[Stream]) -> list[list[Turn] | Exception]:
    """Score `streams` together, or else singly, so that an error reaches only its own call."""
    try:
        return list(score_streams(streams))
    except Exception as error:
        return [error] if len(streams) == 1 else [_score_batch([x])[0] for x in streams]
