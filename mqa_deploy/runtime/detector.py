"""Frames in, boxes out."""

import os
from collections.abc import Callable, Generator, Iterable, Iterator
from contextlib import closing
from dataclasses import replace
from functools import partial
from itertools import chain, islice
from typing import Any, overload

import numpy as np

from mqa_deploy.core.errors import DeployError, DeviceError
from mqa_deploy.core.files import PathLike
from mqa_deploy.core.manifest import Canvas
from mqa_deploy.runtime.backends import Backend, DeviceOptions, open_backend
from mqa_deploy.runtime.batching import Batch, batches
from mqa_deploy.runtime.detections import Detections
from mqa_deploy.runtime.forks import DetectorClosed, between_forks, check_gpu_is_ours, gpu_is_inherited, note_gpu_owner
from mqa_deploy.runtime.letterbox import Letterbox, plan_letterbox
from mqa_deploy.runtime.media.bit_depth import check_bits
from mqa_deploy.runtime.media.images import DeviceFrame, SeveralPages, load_image, pages_or_errors, path_of
from mqa_deploy.runtime.media.live import LiveSource
from mqa_deploy.runtime.media.sources import find_files, is_video, names_many
from mqa_deploy.runtime.media.video import VideoFile
from mqa_deploy.runtime.overlap import overlapped
from mqa_deploy.runtime.tasks import task_of
from mqa_deploy.runtime.tasks.selection import Selection, class_ids, select

# Below this many images, compiling for throughput costs more than it saves.
SHORT_LIST = 8

Outcome = Detections | DeployError
Outcomes = Generator[Outcome, None, None]


class Detector:
    """Runs an .onnx, a .cpu engine or a TensorRT engine. One Detector may be shared between threads.

    On the CPU, it also works in a forked child.

    `conf`, `iou`, `max_det`, `classes`, `agnostic` and `multi_label` can also be given for a single call.
    Arrays are BGR unless `rgb` is set. `canvas` pads every image to one (height, width).
    `bits` is the depth of images that are stored in 16 bits and state none themselves, such as 12 for a 12-bit camera.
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
        bits: int | None = None,
        canvas: Canvas | None = None,
        device: str | None = None,
        threads: int | None = None,
    ) -> None:
        self._rules = Selection(conf, iou, max_det, None, agnostic, multi_label)
        check_bits(bits)
        backend = model if isinstance(model, Backend) else open_backend(model, DeviceOptions(device, threads))
        self._backend: Backend | None = backend
        if backend.gpu is not None:
            note_gpu_owner(backend)
        self.manifest, self.names, self.description = backend.manifest, backend.manifest.names, backend.description
        self._rgb, self._bits, self._canvas = rgb, bits, canvas and (canvas[0], canvas[1])
        try:
            self.task = task_of(self.manifest)
            self._rules = self._rules_with({"classes": classes})
            if self._canvas:
                self.manifest.check_canvas(self._canvas)
        except DeployError:
            self.close()
            raise

    @property
    def backend(self) -> Backend:
        backend = self._backend  # read once, since another thread may close it
        if backend is None:
            raise DetectorClosed()
        if backend.gpu is not None:
            check_gpu_is_ours()
        return backend

    @overload
    def __call__(self, image: list[Any] | tuple[Any, ...], **options: Any) -> list[Detections]: ...
    @overload
    def __call__(self, image: Any, **options: Any) -> Detections: ...
    def __call__(self, image: Any, **options: Any) -> Detections | list[Detections]:
        """One image gives Detections. A list, a folder or a glob gives a list of them."""
        if isinstance(image, list | tuple) or (isinstance(image, str | os.PathLike) and names_many(image)):
            return list(self.stream(image, **options))
        rules = self._rules_with(options)
        (found,) = self._detect([self._load(self._accept(image, self._rgb), self._rgb)], [path_of(image)], rules)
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

        `frames` is any iterable of images, or the path of a video, an image, a folder or a glob. An iterable gives
        one result for each image; a path gives one for each frame or page. An unreadable image raises, unless
        `on_error` is given: then it gets the error and the image is passed over.
        """
        rules = self._rules_with(options)
        outcomes = self._outcomes(_open_source(frames), rules, keep_images, self._rgb)
        if isinstance(frames, str | os.PathLike):
            outcomes = self._with_every_page(outcomes, rules, keep_images)
        with closing(outcomes):  # its threads stop now, even if the caller holds on to an error's traceback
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
        if backend is None or (backend.gpu is not None and gpu_is_inherited()):  # the parent frees its own GPU memory
            return
        backend.close()

    def __enter__(self) -> "Detector":
        return self

    def __exit__(self, *exception: object) -> None:
        self.close()

    def _outcomes(self, source: Iterable[Any], rules: Selection, keep_images: bool, rgb: bool) -> Outcomes:
        """For each image in order, its result or what is wrong with it."""
        backend = self.backend
        is_list, is_live = isinstance(source, list | tuple), isinstance(source, LiveSource)
        is_decoded_here = isinstance(source, VideoFile | LiveSource)  # these give a new BGR array for each frame
        rgb = rgb and not is_decoded_here
        # Reading ahead of a live source would only make its frames older.
        in_turn = is_live or (isinstance(source, list | tuple) and len(source) < SHORT_LIST)
        images: Iterable[Any] = (_or_error(self._accept, image, rgb) for image in source)
        is_callers = not (is_list or is_decoded_here)  # such a source may refill one buffer, or block
        # GPU frames must be accepted on the caller's thread, whose current CUDA stream is the one that writes them.
        if is_list:
            images = list(images)
        elif is_callers and backend.takes_gpu_frames:
            first = list(islice(images, 1))
            in_turn, images = any(isinstance(one, DeviceFrame) for one in first), chain(first, images)
        work = batches(images, 1 if is_live else backend.best_batch, is_callers, keep_images)
        job = partial(self._run_batch, rules=rules, rgb=rgb, keep_images=keep_images, side_by_side=not in_turn)
        if in_turn:
            results = (job(batch, lambda: None) for batch in work)
        else:
            results = overlapped(job, work, backend.workers + 1, may_block=is_callers)
        with closing(results):
            for outcomes in results:
                yield from outcomes

    def _with_every_page(self, outcomes: Outcomes, rules: Selection, keep_images: bool) -> Outcomes:
        """Files of several pages are found as they are decoded, so that ordinary files are opened only once."""
        with closing(outcomes):
            for outcome in outcomes:
                if isinstance(outcome, SeveralPages) and outcome.path:
                    yield from self._page_outcomes(outcome.path, rules, keep_images)
                else:
                    yield outcome

    def _page_outcomes(self, path: str, rules: Selection, keep_images: bool) -> Outcomes:
        pages = pages_or_errors(path, self.manifest.channels, self._bits)
        with closing(self._outcomes(pages, rules, keep_images, rgb=False)) as outcomes:
            for page, outcome in enumerate(outcomes):
                yield replace(outcome, path=path, page=page) if isinstance(outcome, Detections) else outcome

    def _accept(self, image: Any, rgb: bool) -> Any:
        return self.backend.accept(image, rgb) or image

    @between_forks()
    def _load(self, image: Any, rgb: bool) -> Any:
        if isinstance(image, DeviceFrame | DeployError):
            return image
        return load_image(image, self.manifest.channels, rgb, self._bits)

    def _run_batch(
        self,
        batch: Batch,
        release: Callable[[], None],
        rules: Selection,
        rgb: bool,
        keep_images: bool,
        side_by_side: bool,
    ) -> list[Outcome]:
        """`release` lets the source move on to its next frame."""
        if not batch.is_borrowed:
            release()
        outcomes = [_or_error(self._load, given, rgb) for given in batch.images]
        readable = [index for index, image in enumerate(outcomes) if not isinstance(image, DeployError)]
        images, paths = [outcomes[i] for i in readable], [path_of(batch.images[i]) for i in readable]
        results = self._detect(images, paths, rules, side_by_side, on_loaded=release)
        for index, image, found in zip(readable, images, results, strict=True):
            if keep_images:
                found = replace(found, image=image.original if isinstance(image, DeviceFrame) else image)
            outcomes[index] = found
        return outcomes

    @between_forks()
    def _detect(
        self,
        images: list[Any],
        paths: list[str | None],
        rules: Selection,
        side_by_side: bool = False,
        on_loaded: Callable[[], None] | None = None,
    ) -> list[Detections]:
        """Up to one batch of images. Each gets the canvas it would get alone; those that share one run together."""
        letterboxes: list[Letterbox] = [
            plan_letterbox(image.shape[:2], self.manifest, self._canvas) for image in images
        ]
        found: dict[int, Detections] = {}
        canvases = list(dict.fromkeys(letterbox.canvas for letterbox in letterboxes))
        for canvas in canvases:
            members = [index for index, letterbox in enumerate(letterboxes) if letterbox.canvas == canvas]
            with self.backend.runner(len(members), canvas, side_by_side) as runner:
                runner.load([images[i] for i in members], [letterboxes[i] for i in members], rules.logit_floor)
                if on_loaded and canvas == canvases[-1]:
                    on_loaded()
                runner.run()
                candidates = [runner.candidates(slot) for slot in range(len(members))]
            for index, candidate in zip(members, candidates, strict=True):
                kept = select(candidate, self.manifest.head, rules)
                found[index] = self.task.result(candidate, kept, letterboxes[index], self.names, paths[index])
        return [found[index] for index in range(len(images))]

    def _rules_with(self, options: dict[str, Any]) -> Selection:
        if options.get("classes") is not None:
            wanted = options["classes"]
            wanted = [wanted] if isinstance(wanted, str | int) else wanted
            options = {**options, "classes": tuple(index for one in wanted for index in class_ids(self.names, one))}
        return replace(self._rules, **options) if options else self._rules


def _open_source(frames: Iterable[Any] | PathLike) -> Iterable[Any]:
    if isinstance(frames, str | os.PathLike):
        return VideoFile(frames) if is_video(frames) and not names_many(frames) else find_files(frames)
    if isinstance(frames, np.ndarray) and frames.ndim < 4:
        raise DeployError("stream() got one image; expected an iterable of them. Call the Detector instead.")
    return frames


def _or_error(step: Callable[..., Any], *arguments: Any) -> Any:
    """The step's result, or what is wrong with its image. Errors that every later image would meet too raise."""
    try:
        return step(*arguments)
    except (DeviceError, DetectorClosed):
        raise
    except DeployError as error:
        return error
