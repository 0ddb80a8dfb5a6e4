"""One run of a job on this machine: its images, and then its videos."""

import os
from collections.abc import Callable, Generator, Iterator
from contextlib import AbstractContextManager, ExitStack, closing, contextmanager

from mqa_deploy.core.errors import DeployError, DeviceError
from mqa_deploy.core.files import WriteError
from mqa_deploy.jobs.predict.folder import OutputFolder, Saving, open_folder
from mqa_deploy.jobs.predict.growing import Record
from mqa_deploy.jobs.predict.image_saver import ImageSaver, image_outputs, saving_images
from mqa_deploy.jobs.predict.images import ImageInput, detect_images, images_in
from mqa_deploy.jobs.predict.inputs import Input, Inputs, stamp_of
from mqa_deploy.jobs.predict.videos import detect_video, is_finished, save_video, video_outputs
from mqa_deploy.runtime import Detector
from mqa_deploy.runtime.media.video import VideoFile


class PredictRun:
    """`records` yields the JSON record of each image and frame, once it is saved. A bad input goes to `on_error`.

    However the iteration ends, closing it leaves valid files.
    """

    def __init__(
        self,
        detector: Detector,
        inputs: Inputs,
        saving: Saving | None,
        on_error: Callable[[DeployError], None],
        bits: int | None = None,
    ) -> None:
        self._detector = detector
        self._inputs = inputs
        self._saving = saving
        self._on_error = on_error
        self._bits = bits
        self._images = [image for file in inputs.images for image in images_in(file)]
        self._images_done = self._videos_done = 0
        self._last_frame: Record | None = None
        self.has_begun = False
        """Whether the output folder was accepted, so that there may be results to resume from."""
        self.step = "Starting"
        """What the run is doing, for a progress display."""

    def records(self) -> Generator[Record, None, None]:
        with ExitStack() as stack:
            folder = stack.enter_context(self._open_folder(self._saving)) if self._saving else None
            self.has_begun = True
            if self._images:
                yield from self._run_images(folder)
            for file in self._inputs.videos:
                with self._reporting_bad_input():
                    yield from self._run_video(file, folder)
                self._videos_done += 1
                self._last_frame = None

    @property
    def how_far(self) -> str:
        """What is finished, earlier runs' work included."""
        parts = []
        if self._images:
            parts.append(f"{self._images_done} of {len(self._images)} images")
        if self._inputs.videos:
            parts.append(f"{self._videos_done} of {len(self._inputs.videos)} videos")
        if last := self._last_frame:
            parts.append(f"{last['frame'] + 1} frames ({last['time']:.1f} s) of {last['path']}")
        return " and ".join(parts)

    @contextmanager
    def _reporting_bad_input(self) -> Iterator[None]:
        try:
            yield
        except (WriteError, DeviceError):  # the next input would fare no better
            raise
        except DeployError as error:
            self._on_error(error)

    def _open_folder(self, saving: Saving) -> AbstractContextManager[OutputFolder]:
        outputs = image_outputs(self._images, saving)
        outputs += [name for file in self._inputs.videos for name in video_outputs(file, saving)]
        # Each key is worded to fit the message "The earlier run had KEY VALUE".
        plan = {
            "--format": ",".join(sorted(set(saving.formats))),
            "the option": "--draw" if saving.drawn else "--no-draw",
            "its inputs under": self._inputs.root,
        }
        return open_folder(saving, outputs, self._inputs.files, plan)

    def _run_images(self, folder: OutputFolder | None) -> Iterator[Record]:
        if folder is None:
            yield from self._detect_and_save(self._images, saver=None)
            return
        with saving_images(folder, self._images) as (saver, finished_keys):
            waiting = [image for image in self._images if image.key not in finished_keys]
            self._images_done = len(self._images) - len(waiting)
            if folder.saving.drawn:
                self._redraw_deleted([image for image in self._images if image.key in finished_keys], folder, saver)
            yield from self._detect_and_save(waiting, saver)

    def _redraw_deleted(self, finished: list[ImageInput], folder: OutputFolder, saver: ImageSaver) -> None:
        """These images are detected again only to be drawn. Their saved records stay as they are."""
        deleted = [image for image in finished if not os.path.lexists(folder.path / image.drawn_name)]
        for image, found in detect_images(
            self._detector, deleted, self._bits, keep_images=True, on_error=self._on_error
        ):
            with self._reporting_bad_input():
                saver.save_annotated(image, found)

    def _detect_and_save(self, images: list[ImageInput], saver: ImageSaver | None) -> Iterator[Record]:
        keep_images = self._saving is not None and self._saving.drawn
        for image, found in detect_images(self._detector, images, self._bits, keep_images, self._on_error):
            record = image.record(found)
            with self._reporting_bad_input():
                if saver:
                    saver.save(image, found, record)
                self._images_done += 1
                self.step = f"Detecting in image {self._images_done} of {len(self._images)}"
                yield record

    def _run_video(self, file: Input, folder: OutputFolder | None) -> Iterator[Record]:
        remote = self._inputs.remote
        stamp = [remote.frame_count] if remote else stamp_of(file.path)
        if folder and is_finished(folder, file, stamp):
            return
        video = remote or VideoFile(file.path)
        video.warns_of_damage = False  # damage is reported as an error instead
        total = f" of {video.frame_count}" if video.frame_count else ""
        if folder:
            records = save_video(self._detector, video, file, stamp, folder)
        else:
            records = detect_video(self._detector, video)
        with closing(video), closing(records):
            for record in records:
                self._last_frame = record
                self.step = f"Detecting in frame {record['frame'] + 1}{total}"
                yield record
        video.check_complete()
