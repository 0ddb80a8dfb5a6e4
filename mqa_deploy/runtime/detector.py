"""Frames in, boxes out."""

import os
from collections.abc import Callable, Iterable, Iterator
from dataclasses import replace
from itertools import islice
from typing import Any, overload

import numpy as np

from mqa_deploy.errors import DeployError
from mqa_deploy.files import PathLike
from mqa_deploy.runtime.backends import Backend, Placing, open_backend
from mqa_deploy.runtime.decode import Selection, select
from mqa_deploy.runtime.detections import Detections
from mqa_deploy.runtime.images import load_image, path_of
from mqa_deploy.runtime.letterbox import Placement, place, to_picture
from mqa_deploy.runtime.live import LiveSource
from mqa_deploy.runtime.manifest import Canvas
from mqa_deploy.runtime.overlap import overlapped
from mqa_deploy.runtime.sources import find_files, is_video, names_many
from mqa_deploy.runtime.video import VideoFile

# Below this many pictures, compiling for throughput costs more than it saves.
SHORT_LIST = 8


class Detector:
    """Runs an .onnx, a .cpu engine or a TensorRT engine. One Detector may be shared between threads.

    `conf`, `iou`, `max_det`, `classes`, `agnostic` and `multi_label` can also be given for a single call.
    Arrays are BGR unless `rgb` is set. `canvas` pads every picture to one (height, width).
    """

    def __init__(
        self,
        model: PathLike | Backend,
        conf: float = 0.25,
        iou: float = 0.7,
        max_det: int = 300,
        classes: Iterable[int | str] | None = None,
        agnostic: bool = False,
        multi_label: bool = False,
        *,
        rgb: bool = False,
        canvas: Canvas | None = None,
        device: str | None = None,
        threads: int | None = None,
    ) -> None:
        self._rules = Selection(conf, iou, max_det, None, agnostic, multi_label)
        backend = model if isinstance(model, Backend) else open_backend(model, Placing(device, threads))
        self._backend: Backend | None = backend
        self.manifest, self.names, self.description = backend.manifest, backend.manifest.names, backend.description
        self._rgb, self._canvas = rgb, canvas and (canvas[0], canvas[1])
        try:
            self._rules = self._rules_with({"classes": classes})
            if self._canvas:
                self.manifest.check_canvas(self._canvas)
        except DeployError:
            self.close()
            raise

    @property
    def backend(self) -> Backend:
        if self._backend is None:
            raise DeployError("This Detector is closed. Use it inside its `with` block, or open a new one.")
        return self._backend

    @overload
    def __call__(self, picture: list[Any] | tuple[Any, ...], **options: Any) -> list[Detections]: ...
    @overload
    def __call__(self, picture: Any, **options: Any) -> Detections: ...
    def __call__(self, picture: Any, **options: Any) -> Detections | list[Detections]:
        """One picture gives Detections. A list, a folder or a glob gives a list of them."""
        if isinstance(picture, list | tuple) or (isinstance(picture, str | os.PathLike) and names_many(picture)):
            return list(self.stream(picture, **options))
        rules = self._rules_with(options)
        (found,) = self._detect([self._load(picture)], [path_of(picture)], rules)
        return found

    def stream(
        self,
        frames: Iterable[Any] | PathLike,
        *,
        keep_images: bool = False,
        on_error: Callable[[DeployError], None] | None = None,
        **options: Any,
    ) -> Iterator[Detections]:
        """Yield results in order, while later frames are decoded and run.

        `frames` is any iterable of pictures, or a video file, folder or glob. An unreadable picture raises, unless
        `on_error` is given: then it gets the error and the picture is passed over.
        """
        rules, backend = self._rules_with(options), self.backend
        if isinstance(frames, str | os.PathLike):
            frames = VideoFile(frames) if is_video(frames) and not names_many(frames) else find_files(frames)
        if isinstance(frames, np.ndarray) and frames.ndim < 4:
            raise DeployError("stream() got one picture; expected an iterable of them. Call the Detector instead.")
        is_ours = isinstance(frames, VideoFile | LiveSource)  # these give a new BGR array for each frame
        steady, rgb = is_ours or isinstance(frames, list | tuple), self._rgb and not is_ours
        # Reading ahead of a live source would only make its frames older.
        in_turn = isinstance(frames, LiveSource) or (isinstance(frames, list | tuple) and len(frames) < SHORT_LIST)
        batch = 1 if isinstance(frames, LiveSource) else backend.best_batch
        if not steady and (batch > 1 or keep_images):
            frames, steady = (frame.copy() if isinstance(frame, np.ndarray) else frame for frame in frames), True

        def job(pictures: list[Any], release: Callable[[], None]) -> list[Detections | DeployError]:
            if steady or all(map(path_of, pictures)):
                release()
            loaded = [self._try_load(picture, rgb) for picture in pictures]
            good = [index for index, image in enumerate(loaded) if not isinstance(image, DeployError)]
            images, paths = [loaded[index] for index in good], [path_of(pictures[index]) for index in good]
            results = self._detect(images, paths, rules, not in_turn, release if batch == 1 else None)
            for index, image, found in zip(good, images, results, strict=True):
                loaded[index] = replace(found, image=image) if keep_images else found
            return loaded

        source = iter(frames)
        batches = iter(lambda: list(islice(source, batch)), [])
        jobs = (job(one, lambda: None) for one in batches) if in_turn else overlapped(job, batches, backend.workers + 1)
        for outcomes in jobs:
            for outcome in outcomes:
                if isinstance(outcome, Detections):
                    yield outcome
                elif on_error is None:
                    raise outcome
                else:
                    on_error(outcome)

    def warmup(self, *sizes: tuple[int, int]) -> None:
        """Do now the one-off work for frames of each (height, width), for calls and streams; 720p by default."""
        for size in sizes or [(720, 1280)]:
            blank = np.zeros((*size, self.manifest.channels), np.uint8)
            self(blank)
            self([blank] * max(SHORT_LIST, self.backend.workers) * self.backend.best_batch)

    def close(self) -> None:
        backend, self._backend = self._backend, None
        if backend is not None:
            backend.close()

    def __enter__(self) -> "Detector":
        return self

    def __exit__(self, *exception: object) -> None:
        self.close()

    def _load(self, picture: Any, rgb: bool | None = None) -> Any:
        rgb = self._rgb if rgb is None else rgb
        taken = self.backend.accept(picture, rgb)
        return load_image(picture, self.manifest.channels, rgb) if taken is None else taken

    def _try_load(self, picture: Any, rgb: bool) -> Any:
        try:
            return self._load(picture, rgb)
        except DeployError as error:
            return error

    def _detect(
        self,
        images: list[Any],
        paths: list[str | None],
        rules: Selection,
        side_by_side: bool = False,
        on_loaded: Callable[[], None] | None = None,
    ) -> list[Detections]:
        """Up to one batch of images. Each gets the canvas it would get alone; those that share one run together."""
        placements: list[Placement] = [place(image.shape[:2], self.manifest, self._canvas) for image in images]
        found: dict[int, Detections] = {}
        for canvas in dict.fromkeys(placement.canvas for placement in placements):
            members = [index for index, placement in enumerate(placements) if placement.canvas == canvas]
            with self.backend.runner(len(members), canvas, side_by_side) as runner:
                runner.load([images[i] for i in members], [placements[i] for i in members], rules.logit_floor)
                if on_loaded:
                    on_loaded()
                runner.run()
                candidates = [runner.candidates(slot) for slot in range(len(members))]
            for index, candidate in zip(members, candidates, strict=True):
                xyxy, confidence, class_id = select(candidate, self.manifest.head, rules)
                xyxy, size = to_picture(xyxy, placements[index]), placements[index].original
                found[index] = Detections(xyxy, confidence, class_id, self.names, size, paths[index])
        return [found[index] for index in range(len(images))]

    def _rules_with(self, options: dict[str, Any]) -> Selection:
        if options.get("classes") is not None:
            wanted = options["classes"]
            wanted = [wanted] if isinstance(wanted, str | int) else wanted
            options = {**options, "classes": tuple(index for one in wanted for index in self._class_ids(one))}
        return replace(self._rules, **options) if options else self._rules

    def _class_ids(self, wanted: int | str) -> list[int]:
        """By exact name, else by name in any letter case, else by index."""
        text = str(wanted).strip()
        for same in (str, str.casefold) if isinstance(wanted, str) else ():
            if ids := [index for index, name in enumerate(self.names) if same(name) == same(text)]:
                return ids
        if text.isdecimal() and int(text) < len(self.names):
            return [int(text)]
        known = ", ".join(self.names[:20]) + (", ..." if len(self.names) > 20 else "")
        raise DeployError(f"No class {wanted!r}; expected an index under {len(self.names)} or one of: {known}")
