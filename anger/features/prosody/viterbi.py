"""Viterbi decoding in a logarithmic number of tensor operations."""

import torch
from torch import Tensor
from torch.nn.functional import pad


def find_best_path(scores: Tensor) -> Tensor:
    """Return the states (batch, steps + 1) of the highest-scoring path from state 0 to state 0.

    Pairs of steps are merged by a max-plus product, the merged problem is solved recursively, and
    the intermediate states are then recovered. This avoids a Python loop over the steps.

    Args:
        scores: (source_state, target_state, batch, steps), the score of each transition.
    """
    state_count, _, batch_size, step_count = scores.shape
    if step_count == 1:
        return torch.zeros(batch_size, 2, dtype=torch.long, device=scores.device)
    if step_count % 2:
        scores = pad(scores, (0, 1))
        scores[1:, :, :, -1] = -torch.inf  # the appended step must start in the final state, 0
    first, second = scores[..., 0::2].contiguous(), scores[..., 1::2].contiguous()
    merged = first[:, 0, None] + second[0]
    candidate = torch.empty_like(merged)
    for state in range(1, state_count):
        torch.add(first[:, state, None], second[state], out=candidate)
        torch.maximum(merged, candidate, out=merged)

    merged_path = find_best_path(merged)
    source, target = merged_path[:, :-1], merged_path[:, 1:]
    first_scores = first.gather(0, source.expand(1, state_count, -1, -1))[0]
    second_scores = second.gather(1, target.expand(state_count, 1, -1, -1))[:, 0]
    middle = (first_scores + second_scores).max(0).indices  # (batch, pairs)
    return pad(torch.stack([source, middle], 2).flatten(1), (0, 1))[:, : step_count + 1]
