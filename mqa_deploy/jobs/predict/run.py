"""One run of a job on this machine: its images, and then its videos."""

from collections.abc import Callable, Generator, Iterator
from contextlib import AbstractContextManager, ExitStack, closing, contextmanager

from mqa_deploy.core.errors import DeployError, DeviceError
from mqa_deploy.core.files import WriteError
from mqa_deploy.jobs.predict.folder import OutputFolder, Saving, open_folder
from mqa_deploy.jobs.predict.growing import Record
from mqa_deploy.jobs.predict.images import detect_images, image_outputs, images_in, saving_images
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
        self._detector, self._inputs, self._saving, self._on_error = detector, inputs, saving, on_error
        self._bits = bits
        self._images = [image for file in inputs.images for image in images_in(file)]
        self._images_done = self._videos_done = 0
        self._last_frame: Record | None = None
        self.has_begun = False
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
                self._videos_done, self._last_frame = self._videos_done + 1, None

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
        plan = {
            "--format": ",".join(sorted(set(saving.formats))),
            "the option": "--draw" if saving.drawn else "--no-draw",
            "its inputs under": self._inputs.root,
        }
        return open_folder(saving, outputs, self._inputs.files, plan)

    def _run_images(self, folder: OutputFolder | None) -> Iterator[Record]:
        with ExitStack() as stack:
            saver, waiting = None, self._images
            if folder:
                saver, finished = stack.enter_context(saving_images(folder, self._images))
                waiting = [image for image in waiting if image.key not in finished]
            self._images_done = len(self._images) - len(waiting)
            is_drawn = bool(folder and folder.saving.drawn)
            for image, found in detect_images(self._detector, waiting, self._bits, is_drawn, self._on_error):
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
        detector = self._detector
        records = save_video(detector, video, file, stamp, folder) if folder else detect_video(detector, video)
        with closing(video), closing(records):
            for record in records:
                self._last_frame, self.step = record, f"Detecting in frame {record['frame'] + 1}{total}"
                yield record
        video.check_complete()
