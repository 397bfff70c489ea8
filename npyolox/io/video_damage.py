"""This module detects data that is missing from a video although FFmpeg raises no error.

FFmpeg reads a file that was cut off between two packets as if it were complete, and it silently
skips gaps in an MPEG transport stream (a ``.ts`` file). `npyolox.io.video.decode_frames` therefore
passes every packet to a `MissingDataDetector`, which reports missing data at the end of the video.
"""

from __future__ import annotations

import os
from typing import Any

# A video counts as truncated if it is more than this many seconds shorter than its header states.
# The strict tolerance applies if the header also states more frames than were found. Both values
# are chosen, not measured.
_DURATION_TOLERANCE_SECONDS = 0.5
_STRICT_DURATION_TOLERANCE_SECONDS = 0.1

# Where two intact files were concatenated, FFmpeg flags a packet as corrupt and the timestamps
# restart. A flag is therefore ignored if the timestamps restart within this many packets after the
# flagged packet. The value is chosen, not measured.
_MAX_PACKETS_BEFORE_RESTART = 3

# A transport stream consists of fixed-size packets, each with a sync byte at a fixed offset. The
# table maps each packet size to that offset, in bytes.
_SYNC_BYTE = b"\x47"
_SYNC_OFFSET_BY_PACKET_SIZE = {
    188: 0,  # The standard packet.
    192: 4,  # Blu-ray (.m2ts) puts a timestamp before each packet.
    204: 0,  # Broadcasts put error-correction data after each packet.
}
# The sync check reads this many packets at a time. The value is chosen, not measured.
_PACKETS_PER_READ = 4096


class MissingDataDetector:
    """Collects facts about the packets of one video, and infers from them whether data is missing.

    Args:
        av: The PyAV module.
        container: The open PyAV container.
        stream: The container's video stream.
    """

    def __init__(self, av: Any, container: Any, stream: Any) -> None:
        self._av = av
        self._container = container
        self._stream = stream
        self._end_seconds = 0.0
        self._video_packet_count = 0
        self._first_packet_offset: int | None = None  # This is a position in the file, in bytes.
        self._previous_decoding_timestamp: int | None = None
        # Only the first and the latest corrupt packet are kept, so that the list stays small on an
        # endless stream. Packets are numbered from 1.
        self._corrupt_packet_numbers: list[int] = []

    def record_end_time(self, packet: Any) -> None:
        """Record when a packet of any stream ends. The header's duration includes audio too."""
        if packet.pts is not None:
            end_timestamp = packet.pts + (packet.duration or 0)
            self._end_seconds = max(self._end_seconds, float(end_timestamp * packet.time_base))

    def record_video_packet(self, packet: Any) -> None:
        """Count a packet of the video stream, and record whether FFmpeg flagged it as corrupt."""
        self._video_packet_count += 1
        if self._first_packet_offset is None:
            self._first_packet_offset = packet.pos
        if packet.is_corrupt:
            del self._corrupt_packet_numbers[1:]
            self._corrupt_packet_numbers.append(self._video_packet_count)

        if packet.dts is not None:
            previous_timestamp = self._previous_decoding_timestamp
            if previous_timestamp is not None and packet.dts < previous_timestamp:
                self._forget_corruption_at_restart()
            self._previous_decoding_timestamp = packet.dts

    def _forget_corruption_at_restart(self) -> None:
        """Drop the flags of the last few packets, which only mark the join between two files."""
        first_ignored_number = self._video_packet_count - _MAX_PACKETS_BEFORE_RESTART
        self._corrupt_packet_numbers = [
            number for number in self._corrupt_packet_numbers if number < first_ignored_number
        ]

    def describe_missing_data(self) -> list[str]:
        """Return a short description of each problem. Call this method after the last packet."""
        descriptions = []
        stated_seconds = self._read_stated_duration()
        if self._ends_early(stated_seconds):
            descriptions.append(
                f"the video ends at {self._end_seconds:.1f} s of {stated_seconds:.1f} s"
            )
        if self._corrupt_packet_numbers or self._is_transport_stream_with_gap():
            descriptions.append("part of the video's data is missing")
        return descriptions

    def _read_stated_duration(self) -> float:
        """Return the duration that the header states, in seconds, or 0 if it states none."""
        ticks_per_second = self._av.time_base
        seconds: float = (self._container.duration or 0) / ticks_per_second
        if self._container.format.name == "avi":
            # FFmpeg estimates the duration of a truncated AVI from the file's size, but it still
            # reports the frame count from the header. That count gives the full duration.
            seconds = max(seconds, float(self._stream.frames * self._stream.time_base))
        return seconds

    def _ends_early(self, stated_seconds: float) -> bool:
        if self._end_seconds == 0:  # Without timestamps, there is nothing to compare.
            return False
        if self._video_packet_count < self._stream.frames:
            tolerance = _STRICT_DURATION_TOLERANCE_SECONDS
        else:
            tolerance = _DURATION_TOLERANCE_SECONDS
        return stated_seconds - self._end_seconds > tolerance

    def _is_transport_stream_with_gap(self) -> bool:
        """Return whether the video is a transport stream file whose sync bytes are irregular.

        The packet size is not known, so the file counts as intact if any of the sizes fits.
        """
        path = self._container.name
        if self._container.format.name != "mpegts" or not os.path.isfile(path):
            return False
        return not any(
            _has_sync_byte_in_every_packet(path, self._first_packet_offset or 0, packet_size)
            for packet_size in _SYNC_OFFSET_BY_PACKET_SIZE
        )


def _has_sync_byte_in_every_packet(path: str, first_packet_offset: int, packet_size: int) -> bool:
    """Return whether the sync byte recurs every ``packet_size`` bytes up to the end of the file."""
    bytes_at_sync_positions = bytearray()
    with open(path, "rb") as file:
        file.seek(first_packet_offset + _SYNC_OFFSET_BY_PACKET_SIZE[packet_size])
        while chunk := file.read(packet_size * _PACKETS_PER_READ):
            bytes_at_sync_positions += chunk[::packet_size]
    # Some recorders reserve disk space in advance, which leaves zeros after the last packet.
    bytes_at_sync_positions = bytes_at_sync_positions.rstrip(b"\0")
    return bytes_at_sync_positions.count(_SYNC_BYTE) == len(bytes_at_sync_positions)
