"""The checkpoint that an export is like, and the files that lie beside its weights."""

from __future__ import annotations

import functools
import json
import re
from collections.abc import Iterator
from pathlib import Path
from typing import Any

from tilewright.checkpoint.contents import Contents
from tilewright.checkpoint.errors import CheckpointError
from tilewright.checkpoint.exporting.weights_file import SUFFIX, is_export
from tilewright.checkpoint.storage.disk import explained, reading
from tilewright.checkpoint.storage.manifest import DATA_FILE, is_ours
from tilewright.checkpoint.storage.safetensors_file import read_safetensors

CONFIG, ADAPTER_CONFIG = "config.json", "adapter_config.json"
# Transformers, Diffusers and PEFT each look for a name of their own.
WEIGHTS_NAMES = _MODEL, _DIFFUSION, _ADAPTER = [
    stem + SUFFIX for stem in ("model", "diffusion_pytorch_model", "adapter_model")
]

# A loader takes a file of such a name for the model itself: whole, a shard, an index or a variant such as ".fp16".
_STEMS = r"(tf_|flax_|rust_|adapter_|diffusion_(pytorch|flax)_|open_clip_(pytorch_)?)?model|pytorch_model\w*"
_ENDINGS = r"([-.].*)?\.(safetensors|bin|pt|pth|ckpt|h5|keras|msgpack|ot|npz|pdparams)([-.].*)?"
# At any depth: the old weights as converted for other runtimes, a Trainer's saves, and the records of tools.
_STALE = re.compile(
    r".*\.(onnx|onnx[_.]data|ort|gguf|ggml|tflite|mlmodel|mlmodelc|mlpackage)|onnx|openvino|openvino_.*|coreml"
    r"|consolidated\..*|checkpoint-[0-9]+|\.git|\.cache|\.tilewright-.*"
)


class Original:
    """`folder` has its configuration and other files. A file that stands alone has none."""

    def __init__(self, path: Path, contents: Contents) -> None:
        self.path, self.contents = path, contents
        names = [file.name for file in contents.files]
        special = (each for each in (_DIFFUSION, _ADAPTER) for name in names if name.startswith(Path(each).stem))
        self.weights_name = next(special, _MODEL)
        self.is_adapter = self.weights_name == _ADAPTER
        self.config_name = ADAPTER_CONFIG if self.is_adapter else CONFIG
        is_part = re.fullmatch(f"({_STEMS}){_ENDINGS}", path.name) and path.with_name(self.config_name).exists()
        self.folder = path if path.is_dir() else path.parent if is_part else None

    def file(self, name: str) -> Path | None:
        return self.folder / name if self.folder and (self.folder / name).exists() else None

    @functools.cached_property
    def config(self) -> dict[str, Any] | None:
        return self.read_json(self.config_name)

    def read_json(self, name: str) -> dict[str, Any] | None:
        if (path := self.file(name)) is None:
            return None
        with reading(path) as file:
            data = file.read()
        try:
            document = json.loads(data)
        except (ValueError, RecursionError) as error:
            raise CheckpointError(f"{path} is not valid JSON, so it cannot be matched to the model: {error}") from error
        if not isinstance(document, dict):
            raise CheckpointError(f"{path} is not a JSON object, so it cannot be matched to the model")
        return document

    def other_files(self, target: Path) -> dict[str, Path]:
        """All that an export to `target` takes along, by their paths in the folder."""
        if self.folder is None:
            return {}
        # With its configuration there, `from_pretrained` would look for the weights of an adapter that is left behind.
        own = {*self.contents.files} if self.is_adapter else {*self.contents.files, self.folder / ADAPTER_CONFIG}
        stems = {_STEMS, *(re.escape(file.stem) for file in self.contents.files)}
        weights = re.compile(f"({'|'.join(stems)}){_ENDINGS}|{DATA_FILE.pattern}")
        with explained("read", self.folder):
            tops = [path for path in sorted(self.folder.iterdir()) if not weights.fullmatch(path.name)]
            barred = {self.folder.resolve(), target.resolve()}
            files = [file for top in tops for file in self._files(top, barred) if file not in own]
        return {str(file.relative_to(self.folder)): file for file in files}

    def _files(self, path: Path, barred: set[Path]) -> Iterator[Path]:
        """Follows links, of which the Hub's cache is made, but never into the `barred` folders."""
        if _STALE.fullmatch(path.name):
            return
        if not path.exists():
            raise CheckpointError(f"{path} is a link to a file that is missing. Restore the file, or remove the link")
        if path.is_file():
            yield path
        elif path.is_dir() and path.resolve() not in barred and not self._is_another_save(path):
            for child in sorted(path.iterdir()):
                yield from self._files(child, barred | {path.resolve()})

    def _is_another_save(self, folder: Path) -> bool:
        """A checkpoint, or an export of this same model, as opposed to a part of the model such as "2_Dense"."""
        file = folder / self.weights_name
        return is_ours(folder) or (is_export(file) and self.contents.weights.keys() <= read_safetensors(file)[0].keys())
