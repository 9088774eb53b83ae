import io

import numpy as np
import pytest

from tilewright.recipes.errors import DataError
from tilewright.recipes.pointcloud.cloud_file import read_cloud
from tilewright.recipes.pointcloud.folder import list_clouds

# 60 points fill a file evenly at every usual width.
POINTS = np.random.default_rng(0).integers(0, 50, (60, 3)) + np.array([0.0, 100.0, 300.0])
EXTRA = np.random.default_rng(1).random((60, 3))


def npy(array, save=np.save):
    save(buffer := io.BytesIO(), array)
    return buffer.getvalue()


def raw(points=POINTS, extra=1, dtype="<f4"):
    return np.hstack([points, EXTRA[:, :extra]]).astype(dtype).tobytes()


READABLE = {
    "float64.npy": npy(POINTS),
    "half.npy": npy(POINTS.astype(np.float16)),
    "integers.npy": npy(POINTS.astype(np.uint16)),
    "big-endian.npy": npy(POINTS.astype(">f4")),
    "fortran.npy": npy(np.asfortranarray(POINTS)),
    "normals.NPY": npy(np.hstack([POINTS, EXTRA * np.nan])),
    "transposed.npy": npy(POINTS.T),
    "batch-of-one.npy": npy(POINTS[None]),
    "records.npy": npy(np.rec.fromarrays([EXTRA[:, 0], *POINTS.T[::-1]], names="intensity,Z,Y,X")),
    "no-returns.npy": npy(np.vstack([[np.nan, 0, 0], POINTS, [0, 0, np.inf]])),
    "kitti.BIN": raw(),
    "scanobjectnn.bin": np.append(60, np.hstack([POINTS, EXTRA, EXTRA, EXTRA[:, :2]])).astype("<f4").tobytes(),
    "saved-by-numpy.bin": npy(POINTS),
}
UNREADABLE = {
    "empty.bin": (b"", "is empty"),
    "objects.npy": (npy(np.array([{"points": POINTS}])), "never unpickled"),
    "archive.npy": (npy(POINTS, np.savez), "zip archive"),
    "text.npy": (b"1 2 3\n", "not in NumPy's format"),
    "cut.npy": (npy(POINTS)[:-9], "cut short"),
    "header.npy": (npy(POINTS).replace(b")", b"(", 1), "damaged"),
    "flat.npy": (npy(POINTS[:, :2]), r"shape \(60, 2\)"),
    "many.npy": (npy(POINTS.reshape(2, 30, 3)), r"shape \(2, 30, 3\)"),
    "words.npy": (npy(POINTS.astype(str)), "not real numbers"),
    "fields.npy": (npy(np.rec.fromarrays(POINTS.T, names="a,b,c")), "fields a, b, c"),
    "none.npy": (npy(POINTS[:0]), "no point"),
    "nan.npy": (npy(POINTS * np.nan), "no point"),
    "cut.bin": (raw()[:-4], "956 bytes.*--bin-columns"),
    "float64.bin": (raw(POINTS / 7, dtype="<f8"), "astype"),
    "three.bin": (raw(extra=0), "may have 3.*--bin-columns"),
    "centred.bin": (raw(EXTRA - 0.5, extra=0), "may have 3.*--bin-columns"),
    "nuscenes.bin": (raw(extra=2), "may have 5.*--bin-columns"),
}


@pytest.mark.parametrize("name", READABLE)
def test_a_cloud_is_the_same_however_it_was_saved(name, tmp_path):
    (tmp_path / name).write_bytes(READABLE[name])
    points = read_cloud(tmp_path / name)
    assert points.dtype == np.float64 and np.array_equal(points, POINTS)


@pytest.mark.parametrize("name", UNREADABLE)
def test_a_bad_file_is_named_with_its_cause(name, tmp_path):
    content, cause = UNREADABLE[name]
    (tmp_path / name).write_bytes(content)
    with pytest.raises(DataError, match=f"{name} .*{cause}"):
        read_cloud(tmp_path / name)


@pytest.mark.parametrize("extra", [0, 2])
def test_the_width_of_a_bin_file_can_be_given(extra, tmp_path):
    (tmp_path / "scan.bin").write_bytes(raw(extra=extra))
    assert np.array_equal(read_cloud(tmp_path / "scan.bin", 3 + extra), POINTS)


def listing_of(folder, names):
    for name in names:
        (folder / name).parent.mkdir(parents=True, exist_ok=True)
        (folder / name).touch()
    return list_clouds(folder)


@pytest.mark.parametrize(
    "layout", ["{split}/{name}", "{name}/{split}", "unpacked/{split}/{name}/scans", "{split}/unpacked/{name}"]
)
@pytest.mark.parametrize("splits", [("train", "test"), ("Train", "VAL")], ids=["test", "val"])
def test_splits_lie_above_or_below_the_classes(layout, splits, tmp_path):
    places = [(layout.format(split=split, name=name), split, name) for split in splits for name in ("cup", "bed")]
    clutter = ["__MACOSX/bed/0.npy", ".cache/bed/0.npy", f"{places[0][0]}/._0.npy", "README.txt", "labels.npy"]
    listing = listing_of(tmp_path, [f"{place}/{split}-{name}.Npy" for place, split, name in places] + clutter)
    assert listing.classes == ["bed", "cup"] and listing.remarks == ["2 other files are not used"]
    for files, split in zip((listing.train, listing.test), splits, strict=True):
        assert [(each.path.stem, each.label) for each in files] == [(f"{split}-bed", 0), (f"{split}-cup", 1)]


@pytest.mark.parametrize("layout", ["{name}", "unpacked/{name}", "{split}/{name}", "{name}/{split}"])
def test_a_class_may_be_called_train(layout, tmp_path):
    places = [(split, name) for split in ("train", "test") for name in ("car", "train")]
    listing = listing_of(tmp_path, [f"{layout.format(split=a, name=b)}/{b}-{a}.npy" for a, b in places])
    assert listing.classes == ["car", "train"]
    for files, split in ((listing.train, "train"), (listing.test, "test")):
        assert [(each.path.stem.split("-")[0], each.label) for each in files] == [("car", 0), ("train", 1)]
        assert "{split}" not in layout or all(each.path.stem.endswith(split) for each in files)


def test_without_splits_a_fifth_of_each_class_is_held_out(tmp_path):
    names = [f"{name}/{number}.bin" for name, count in (("a", 20), ("b", 2), ("c", 1)) for number in range(count)]
    listing, moved = (listing_of(tmp_path / each, names) for each in ("here", "there"))
    assert [each.label for each in listing.test] == [0, 0, 0, 0, 1]
    assert len({*listing.train, *listing.test}) == len(listing.train) + 5 == 23
    assert [each.path.name for each in listing.test] == [each.path.name for each in moved.test]


def test_links_are_followed_but_not_in_circles(tmp_path):
    listing_of(tmp_path, ["a/0.npy", "a/1.npy", "b/0.npy", "b/1.npy"])
    (tmp_path / "c").symlink_to("b")
    (tmp_path / "a" / "up").symlink_to("..")
    listing = list_clouds(tmp_path)
    assert listing.classes == ["a", "b", "c"] and len(listing.train + listing.test) == 6


@pytest.mark.parametrize(
    ("names", "cause"),
    [
        ([], "does not exist"),
        (["0.npy", "1.npy"], "a subfolder of .npy or .bin clouds for each class"),
        (["a/0.ply", "b/0.ply"], "a subfolder of .npy or .bin clouds"),
        (["train/a/0.npy", "test/a/0.npy"], "at least two classes"),
        (["train/a/0.npy", "test/b/0.npy"], "no training clouds of the class 'b'"),
        (["a/0.npy", "b/0.npy"], "none to test on"),
    ],
)
def test_a_folder_that_cannot_be_trained_on_is_refused(names, cause, tmp_path):
    with pytest.raises(DataError, match=cause):
        listing_of(tmp_path / "clouds", names)
