"""Frames in, boxes out."""

import os
from collections.abc import Callable, Generator, Iterable, Iterator
from contextlib import closing
from dataclasses import replace
from functools import partial
from typing import Any, NamedTuple, overload

import numpy as np

from mqa_deploy.core.errors import DeployError, DeviceError
from mqa_deploy.core.files import PathLike
from mqa_deploy.core.manifest import Canvas
from mqa_deploy.runtime.backends import Backend, DeviceOptions, open_backend
from mqa_deploy.runtime.batching import SHORT_LIST, Batch, batches, schedule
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

Outcome = Detections | DeployError
"""An image's result, or what is wrong with the image."""
Outcomes = Generator[Outcome, None, None]


class _StreamOptions(NamedTuple):
    rules: Selection
    rgb: bool
    keep_images: bool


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
        if backend.on_gpu:
            note_gpu_owner(backend)
        self.manifest = backend.manifest
        self.names = backend.manifest.names
        self.description = backend.description
        self._rgb, self._bits = rgb, bits
        self._canvas = (canvas[0], canvas[1]) if canvas else None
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
        if backend.on_gpu:
            check_gpu_is_ours()
        return backend

    @overload
    def __call__(self, image: list[Any] | tuple[Any, ...], **options: Any) -> list[Detections]: ...
    @overload
    def __call__(self, image: Any, **options: Any) -> Detections: ...
    def __call__(self, image: Any, **options: Any) -> Detections | list[Detections]:
        """One image gives Detections. A list, a folder or a glob gives a list of them."""
        is_folder_or_glob = isinstance(image, str | os.PathLike) and names_many(image)
        if is_folder_or_glob or isinstance(image, list | tuple):
            return list(self.stream(image, **options))
        rules = self._rules_with(options)
        loaded = self._load(self._accept(image, self._rgb), self._rgb)
        return self._detect([loaded], [path_of(image)], rules)[0]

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
        source = _open_source(frames)
        is_decoded_here = isinstance(source, VideoFile | LiveSource)  # these always give BGR
        stream_options = _StreamOptions(rules, self._rgb and not is_decoded_here, keep_images)
        outcomes = self._outcomes(source, stream_options)
        if isinstance(frames, str | os.PathLike):
            outcomes = self._with_every_page(outcomes, stream_options)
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
        if backend is None or (backend.on_gpu and gpu_is_inherited()):  # the parent frees its own GPU memory
            return
        backend.close()

    def __enter__(self) -> "Detector":
        return self

    def __exit__(self, *exception: object) -> None:
        self.close()

    def _outcomes(self, source: Iterable[Any], options: _StreamOptions) -> Outcomes:
        """One for each image, in order."""
        plan = schedule(source, lambda image: _or_error(self._accept, image, options.rgb), self.backend)
        work = batches(plan.images, plan.batch_size, plan.is_callers, options.keep_images)
        job = partial(self._run_batch, options=options, side_by_side=not plan.in_turn)
        if plan.in_turn:
            results = (job(batch, lambda: None) for batch in work)
        else:
            results = overlapped(job, work, self.backend.workers + 1, may_block=plan.is_callers)
        with closing(results):
            for outcomes in results:
                yield from outcomes

    def _with_every_page(self, outcomes: Outcomes, options: _StreamOptions) -> Outcomes:
        """Files of several pages are found as they are decoded, so that ordinary files are opened only once."""
        with closing(outcomes):
            for outcome in outcomes:
                if isinstance(outcome, SeveralPages) and outcome.path:
                    yield from self._page_outcomes(outcome.path, options)
                else:
                    yield outcome

    def _page_outcomes(self, path: str, options: _StreamOptions) -> Outcomes:
        pages = pages_or_errors(path, self.manifest.channels, self._bits)
        with closing(self._outcomes(pages, options._replace(rgb=False))) as outcomes:
            for page, outcome in enumerate(outcomes):
                yield replace(outcome, path=path, page=page) if isinstance(outcome, Detections) else outcome

    def _accept(self, image: Any, rgb: bool) -> Any:
        """A frame in the GPU's memory becomes a DeviceFrame. Any other image is left for `_load`."""
        on_device = self.backend.accept(image, rgb)
        return image if on_device is None else on_device

    @between_forks()
    def _load(self, image: Any, rgb: bool) -> Any:
        """The image as an array. A frame on the GPU, or the error that `_accept` gave, is passed on."""
        if isinstance(image, DeviceFrame | DeployError):
            return image
        return load_image(image, self.manifest.channels, rgb, self._bits)

    def _run_batch(
        self, batch: Batch, release: Callable[[], None], options: _StreamOptions, side_by_side: bool
    ) -> list[Outcome]:
        """`release` lets the source move on to its next frame."""
        if not batch.is_borrowed:
            release()
        outcomes = [_or_error(self._load, given, options.rgb) for given in batch.images]
        readable = [index for index, image in enumerate(outcomes) if not isinstance(image, DeployError)]
        images = [outcomes[index] for index in readable]
        paths = [path_of(batch.images[index]) for index in readable]
        results = self._detect(images, paths, options.rules, side_by_side, on_loaded=release)
        for index, image, found in zip(readable, images, results, strict=True):
            if options.keep_images:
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
