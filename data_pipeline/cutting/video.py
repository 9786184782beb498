"""The frames of a video, through PyAV. Times are in seconds from its first frame."""

import math
from bisect import bisect_right
from collections.abc import Hashable, Iterator, Sequence
from heapq import heappop, heappush
from typing import IO, Any, NamedTuple

import numpy as np

from untaught.data_pipeline.base.errors import BadFile
from untaught.data_pipeline.cutting.names import Piece
from untaught.data_pipeline.cutting.settings import Cutting
from untaught.data_pipeline.cutting.source import Source, import_extra
from untaught.data_pipeline.decoding.reader import MOST_PIXELS

# FFmpeg also knows playlists, which name other files and addresses. A file's contents must not choose those.
_CONTAINERS = "mov,matroska,avi,mpegts,mpeg,asf,flv,ogg,mxf"
_ROUNDING = 2e-6  # A name has six decimals.
_LONGEST_BLOCK = 20  # Seconds. Further than this, seeking is also quicker than decoding on.
_FIRST_STEP_BACK = 1.0

# Frames with more pixels are cached as JPEG, since an hour of 1080p would otherwise fill the cache.
_LARGEST_EXACT_FRAME = 2**20


class _Frame(NamedTuple):
    time: float
    decoded: Any  # PyAV's


class Video(Source):
    """A file's main video stream."""

    def __init__(self, stream: IO[bytes]) -> None:
        av = import_extra("av", "Reading video", "av")
        self._container = av.open(stream, container_options={"format_whitelist": _CONTAINERS})
        self._video = self._container.streams.best("video")
        if self._video is None:
            raise BadFile("it has no video stream")
        decoder = self._video.codec_context
        if decoder is None:
            raise BadFile("FFmpeg has no decoder for its video")
        decoder.thread_type = "AUTO"
        self.height, self.width = decoder.height, decoder.width
        if self.height * self.width > MOST_PIXELS:
            raise BadFile(f"it is {self.width:,} × {self.height:,}, and the limit is {MOST_PIXELS:,} pixels")
        self.pixel_bytes = 3
        self._is_avi = self._container.format.name == "avi"
        self._start = self._video.start_time or 0
        if self._is_avi:  # Its guessed times begin after the decoder's delay.
            self._start = next(self._container.demux(self._video)).pts or 0
            self._container.seek(0, stream=self._video)
        self._times: tuple[np.ndarray, list[float]] | None = None
        self._tick = float(self._video.time_base)

    def planes(self, cutting: Cutting) -> list[Piece]:
        """The first frame of each interval. Nothing is decoded."""
        times, _ = self._timeline()
        if not len(times):
            raise BadFile("it has no frames")
        if cutting.interval:
            _, firsts = np.unique((times + _ROUNDING) // cutting.interval, return_index=True)
            times = times[firsts]
        return [Piece(t=round(time, 6)) for time in times.tolist()]

    def keeps_as_jpeg(self, pixels: int) -> bool:
        """It does for large frames."""
        return pixels > _LARGEST_EXACT_FRAME

    def block_of(self, piece: Piece) -> Hashable:
        """A frame can only be decoded from the keyframe before it on, so those that share one are a block."""
        _, keyframes = self._timeline()
        time = piece.t or 0
        following = bisect_right(keyframes, time + _ROUNDING)
        since_keyframe = time - keyframes[following - 1] if following else time
        return following, max(math.floor(since_keyframe / _LONGEST_BLOCK), 0)

    def pixels_of(self, planes: Sequence[Piece]) -> Iterator[np.ndarray]:
        """For each time, the first frame that is not earlier."""
        frames: Iterator[_Frame] = iter(())
        frame = None
        reached = math.inf
        for plane in planes:
            wanted = (plane.t or 0) - _ROUNDING
            if not reached <= wanted <= reached + _LONGEST_BLOCK:
                frames = self._frames_from(wanted)
                frame = next(frames, None)
            while frame is not None and frame.time < wanted:
                frame = next(frames, None)
            if frame is None:
                raise BadFile("the video ends, or is cut off, before this frame")
            reached = wanted
            yield np.rot90(frame.decoded.to_ndarray(format="rgb24"), round(frame.decoded.rotation / 90))

    def _time_of(self, timestamp: int) -> float:
        return (timestamp - self._start) * self._tick

    def _timeline(self) -> tuple[np.ndarray, list[float]]:
        # Up to Python 3.11, `cached_property` would let only one video at a time be read.
        if self._times is None:
            self._times = self._read_timeline()
        return self._times

    def _read_timeline(self) -> tuple[np.ndarray, list[float]]:
        """The rising times of all frames, and of the keyframes."""
        times = []
        keyframes = []
        for packet in self._container.demux(self._video):
            timestamp = packet.dts if packet.pts is None else packet.pts
            if timestamp is None:
                continue
            time = self._time_of(timestamp)
            if packet.is_keyframe:
                keyframes.append(time)
            # A trimmed video still holds the frames before its start.
            if not packet.is_discard and time >= 0:
                times.append(time)
        return np.unique(times), sorted(keyframes)

    def _frames_from(self, time: float) -> Iterator[_Frame]:
        """Decodes on from a frame that is not later. In a stream without an index, a seek may land too late."""
        step_back = 0.0
        while True:
            target = time + 2 * _ROUNDING - step_back
            self._container.seek(self._start + math.floor(target / self._tick), stream=self._video)
            frames = self._decoded()
            first = next(frames, None)
            if target < -_FIRST_STEP_BACK or (first is not None and first.time <= time + 2 * _ROUNDING):
                break
            step_back = max(2 * step_back, _FIRST_STEP_BACK)
        if first is not None:
            yield first
            yield from frames

    def _decoded(self) -> Iterator[_Frame]:
        """The frames from where the stream stands."""
        unused: list[int] = []  # a heap of the packets' timestamps
        first_timestamp = None
        for packet in self._container.demux(self._video):
            if self._is_avi and packet.pts is not None:
                heappush(unused, packet.pts)
            for frame in packet.decode():
                timestamp = frame.pts
                if timestamp is None:
                    continue
                first_timestamp = timestamp if first_timestamp is None else first_timestamp
                # AVI stores no times of presentation. The frames come in order, but their guessed times may not.
                while unused and (timestamp := heappop(unused)) < first_timestamp:
                    pass
                yield _Frame(self._time_of(timestamp), frame)
