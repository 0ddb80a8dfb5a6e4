"""Searches find each file once, and name the media that they pass over."""

import os

import pytest

from mqa_deploy import DeployError
from mqa_deploy.runtime.media.live import is_live
from mqa_deploy.runtime.media.sources import VIDEO_SUFFIXES, find_files, search


def touch(folder, *names):
    for name in names:
        (folder / name).parent.mkdir(parents=True, exist_ok=True)
        (folder / name).touch()


@pytest.mark.parametrize("pattern", ["", "**", "**/*.png", "**/**/*.png", "*/../**/?.png"])
def test_links_repeat_nothing(tmp_path, pattern):
    top = tmp_path / "top"
    touch(tmp_path, "top/1.png", "top/z/2.png", "top/z/deep/3.png", "elsewhere/4.png")
    links = {"z/up": top, "z/deep/up": top / "z", "a-shortcut": top / "z/deep", "far": tmp_path / "elsewhere"}
    for name, target in {**links, "z/5.png": top / "1.png"}.items():
        (top / name).symlink_to(target)
    found = find_files(top / pattern)
    if ".." in pattern:
        assert len({(path.parent.resolve(), path.name) for path in found}) == len(found)
        return
    assert [path.relative_to(top).as_posix() for path in found] == [
        "1.png",
        "far/4.png",
        "z/2.png",
        "z/5.png",
        "z/deep/3.png",
    ]


def test_media_are_found_or_named(tmp_path):
    touch(tmp_path, "a.png", "b.HEIF", "c.heif", "d.NEF", "e.M2TS", "f.3g2", "labels.txt", "logo.svg", "._g.heic")
    assert [path.name for path in search(tmp_path, VIDEO_SUFFIXES).files] == ["e.M2TS", "f.3g2"]
    with pytest.warns(UserWarning) as caught:
        assert find_files(tmp_path) == [tmp_path / "a.png"]
    assert [str(one.message).partition(" file")[0] for one in caught] == [
        f"Skipped {what}" for what in ("2 .heif", "1 .nef", "1 .m2ts", "1 .3g2")
    ]
    with pytest.raises(DeployError, match=r"Found nothing.*Skipped 1 \.nef"):
        find_files(tmp_path / "d*")


def test_a_folder_that_cannot_be_listed_is_named(tmp_path, monkeypatch):
    touch(tmp_path, "a.png", "locked/b.png")
    scandir = os.scandir

    def refuse(path):  # permissions do not bind the root user
        if str(path).endswith("locked"):
            raise PermissionError(13, "Permission denied", str(path))
        return scandir(path)

    monkeypatch.setattr(os, "scandir", refuse)
    with pytest.warns(UserWarning, match="locked: Permission denied"):
        assert len(find_files(tmp_path)) == 1


@pytest.mark.parametrize("name", ["goal ! again.png", "7", "a ! b/c.png"])
def test_a_file_that_exists_is_not_a_live_source(tmp_path, monkeypatch, name):
    monkeypatch.chdir(tmp_path)
    assert is_live(name)
    touch(tmp_path, name)
    assert not is_live(name) and not is_live(name + "*")
