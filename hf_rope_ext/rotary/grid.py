"""Time, height and width positions for a mix of text, images and video."""

from collections.abc import Sequence
from typing import Any, Literal

import torch

Segment = int | Sequence[int] | torch.Tensor


def grid_positions(
    *rows: Sequence[Segment],
    spatial_merge_size: int = 1,
    time_step: float = 1.0,
    padding_side: Literal["left", "right"] = "left",
    device: torch.device | str | None = None,
) -> torch.Tensor:
    """`(3, batch, seq)` position ids, with one argument per row of the batch.

    A row is a list of segments: `n` for n text tokens, `(height, width)` for an image, or `(frames, height, width)`,
    such as a row of a processor's `image_grid_thw`. Each segment starts one past the largest position before it.
    Qwen3.5 and Qwen3-VL put timestamp text between video frames, so give each of their frames as an image.

        grid_positions([5, (4, 6), 3], spatial_merge_size=2)  # 5 text, 2×3 image and 3 text tokens: (3, 1, 14)

    Args:
        rows: one list of segments for each sequence of the batch.
        spatial_merge_size: patches merged into one token along height and along width.
        time_step: positions between the frames of one `(frames, height, width)` segment.
        padding_side: where shorter rows are padded with zeros.
        device: the device of the result.
    """
    if not rows or any(not isinstance(row, list) or not row for row in rows):
        raise ValueError("Pass each row as a non-empty list of segments, as in grid_positions([5, (4, 6), 3], [14]).")
    if spatial_merge_size < 1 or not 0 <= time_step < float("inf"):
        raise ValueError(f"spatial_merge_size={spatial_merge_size} must be ≥ 1 and time_step={time_step} ≥ 0.")
    row_positions = []
    for row in rows:
        segment_positions, start = [], 0
        for segment in row:
            segment_positions.append(_build_segment_positions(segment, spatial_merge_size, time_step) + start)
            start = int(segment_positions[-1].max()) + 1 if segment_positions[-1].numel() else start
        row_positions.append(torch.cat(segment_positions))
    padded = torch.nn.utils.rnn.pad_sequence(row_positions, batch_first=True, padding_side=padding_side)
    return padded.permute(2, 0, 1).contiguous().to(device)


def _build_segment_positions(segment: Any, merge_size: int, time_step: float) -> torch.Tensor:
    """(tokens, 3) positions that start at 0."""
    sizes = segment.tolist() if hasattr(segment, "tolist") else segment
    match sizes:
        case int(token_count) if token_count >= 0:
            return torch.arange(token_count)[:, None].expand(-1, 3)
        case [int(height), int(width)]:
            return _build_segment_positions((1, height, width), merge_size, time_step)
        case [int(frames), int(height), int(width)] if min(sizes) > 0:
            if height % merge_size or width % merge_size:
                raise ValueError(
                    f"A grid of {height}×{width} patches is not divisible by spatial_merge_size={merge_size}."
                )
            times = (torch.arange(frames) * time_step).long()
            return torch.cartesian_prod(times, torch.arange(height // merge_size), torch.arange(width // merge_size))
    raise ValueError(
        f"{segment!r} is not a segment. Use a count of text tokens, (height, width) or (frames, height, width), "
        "in positive integers."
    )
