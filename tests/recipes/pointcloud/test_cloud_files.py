import io
import sys

import numpy as np
import pytest

from tilewright.recipes.errors import DataError
from tilewright.recipes.pointcloud.cloud_file import read_cloud
from tilewright.recipes.pointcloud.data import load_clouds
from tilewright.recipes.pointcloud.folder import list_clouds
from tilewright.recipes.pointcloud.settings import PointCloudSettings

# 60 points fill a file evenly at every usual width.
POINTS = np.random.default_rng(0).integers(0, 50, (60, 3)) + np.array([0.0, 100.0, 300.0])
EXTRA = np.random.default_rng(1).random((60, 3))


def npy(array, save=np.save):
    save(buffer := io.BytesIO(), array)
    return buffer.getvalue()


def raw(points=POINTS, extra=1, dtype="<f4"):
    return np.hstack([points, EXTRA[:, :extra]]).astype(dtype).tobytes()


def lines(points=POINTS):
    return "".join(" ".join(map(str, point)) + "\n" for point in points)


def ply(body, form="ascii", faces=0):
    axes = "".join(f"property float {axis}\n" for axis in "zyx")
    polygons = f"element face {faces}\nproperty list uchar int vertex_indices\n" if faces else ""
    return f"ply\nformat {form} 1.0\nelement vertex 60\n{axes}{polygons}end_header\n".encode() + body


OFF = f"OFF\n60 2 0\n{lines()}3 0 1 2\n4 0 1 2 3\n"
REVERSED = POINTS[:, ::-1]
READABLE = {
    "mesh.off": OFF.encode(),
    "modelnet.OFF": OFF.replace("OFF\n", "OFF").encode(),
    "no-faces.off": f"OFF\n60 0 0\n{lines()}".encode(),
    "colours.off": f"COFF\n60 0 0\n{lines(np.hstack([POINTS, EXTRA]))}".encode(),
    "notepad.off": ("# OFF 1 2 by José\n" + OFF).replace("\n", "\r\n").encode("utf-16"),
    "text.ply": ply(lines(REVERSED).encode()),
    "mesh.ply": ply(f"{lines(REVERSED)}3 0 1 2\n".encode(), faces=1),
    "little.ply": ply(REVERSED.astype("<f4").tobytes(), "binary_little_endian"),
    "big.ply": ply(REVERSED.astype(">f4").tobytes(), "binary_big_endian"),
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
    "cut.off": (OFF[:200].encode(), "cut short"),
    "lost-vertex.off": (f"OFF\n60 1 0\n{lines(POINTS[1:])}3 0 1 2\n".encode(), "promises 1 faces"),
    "page.off": (b"<html>Not found</html>", "does not start with OFF"),
    "cut-text.ply": (ply(lines(POINTS[:50]).encode()), "promises 60 vertices, and it has 50"),
    "cut-binary.ply": (ply(raw(extra=0)[:-12], "binary_little_endian"), "cut short"),
    "times.bin": (raw(np.hstack([POINTS, EXTRA[:, :2], np.full((60, 1), 1e15)]), extra=0), "--bin-columns"),
    "seven.bin": (raw(np.hstack([POINTS, EXTRA])), "may have .*7.*--bin-columns"),
    "eight.bin": (raw(np.hstack([POINTS + 9, EXTRA]), extra=2), "may have .*8.*--bin-columns"),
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
    "nuscenes.bin": (raw(extra=2), "may have 3 or 5.*--bin-columns"),
}


@pytest.mark.parametrize("name", READABLE)
def test_a_cloud_is_the_same_however_it_was_saved(name, tmp_path):
    (tmp_path / name).write_bytes(READABLE[name])
    points = read_cloud(tmp_path / name).points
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
    assert np.array_equal(read_cloud(tmp_path / "scan.bin", 3 + extra).points, POINTS)


def test_a_mesh_without_trimesh_names_the_extra(tmp_path, monkeypatch):
    monkeypatch.setitem(sys.modules, "trimesh.exchange.off", None)
    (tmp_path / "chair.off").write_text(OFF)
    with pytest.raises(DataError, match=r"chair.off needs trimesh.*tilewright\[meshes\]"):
        read_cloud(tmp_path / "chair.off")


def description_of(folder, files):
    for name, content in files.items():
        (folder / name).parent.mkdir(exist_ok=True)
        (folder / name).write_bytes(content)
    return load_clouds(PointCloudSettings(data=folder), "cpu").description


def test_the_columns_and_the_points_left_out_are_told(tmp_path):
    names = ("a/mesh.off", "a/no-returns.npy", "b/kitti.BIN", "b/big.ply")
    description = description_of(tmp_path, {name: READABLE[name[2:]] for name in names})
    assert {
        "x, y, z = the vertices in 2 files",
        "x, y, z = the first 3 of 3 columns in 1 file",
        "x, y, z = the first 3 of 4 columns in 1 file",
        "points left out as not finite: 2",
    } <= set(description.split("; "))


def test_the_sizes_of_all_files_can_settle_the_width(tmp_path):
    noise = np.random.default_rng(2).random((61, 4), np.float32)
    files = {f"{name}.bin": noise[:60].tobytes() for name in ("a/0", "a/1", "b/0", "b/1")}
    with pytest.raises(DataError, match="may have 3"):
        description_of(tmp_path, files)
    assert "of 4 columns in 5 files" in description_of(tmp_path, {"b/2.bin": noise.tobytes()})


def test_eight_columns_do_not_pass_for_four(tmp_path):
    noise = np.random.default_rng(2).random((71, 8), np.float32)
    files = {f"{'ab'[count % 2]}/{count}.bin": noise[:count].tobytes() for count in range(64, 72)}
    with pytest.raises(DataError, match=r"suit 8 values.*--bin-columns"):
        description_of(tmp_path, files)
    # The x of a unit sphere is like that of its normals, so only the intensity shows the width.
    noise[:, 3] += 9
    (tmp_path / "one.bin").write_bytes(noise[:64].tobytes())
    with pytest.raises(DataError, match=r"may have 8.*--bin-columns"):
        read_cloud(tmp_path / "one.bin")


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


def test_a_mesh_gives_way_to_its_converted_copy(tmp_path):
    listing = listing_of(tmp_path, ["a/0.off", "a/0.npy", "a/1.off", "b/0.off", "b/1.off", "b/1.ply"])
    used = {str(each.path.relative_to(tmp_path)) for each in listing.train + listing.test}
    assert used == {"a/0.npy", "a/1.off", "b/0.off", "b/1.off"} and "2 other files are not used" in listing.remarks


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
        (["0.npy", "1.npy"], "a subfolder of clouds .* for each class"),
        (["a/0.las", "b/0.las"], r"clouds \(.npy, .bin, .off, .ply\)"),
        (["train/a/0.npy", "test/a/0.npy"], "at least two classes"),
        (["train/a/0.npy", "test/b/0.npy"], "no training clouds of the class 'b'"),
        (["a/0.npy", "b/0.npy"], "none to test on"),
    ],
)
def test_a_folder_that_cannot_be_trained_on_is_refused(names, cause, tmp_path):
    with pytest.raises(DataError, match=cause):
        listing_of(tmp_path / "clouds", names)
