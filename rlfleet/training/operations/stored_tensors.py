"""Reading a file from ``torch.save`` one tensor at a time.

``torch.load`` reads or maps the whole file, of which a replay buffer can be nearly all. This module
unpickles only the structure, with a :class:`StoredTensor` in the place of each tensor. Like
``weights_only=True``, it runs no code that the file names.
"""

import codecs
import collections
import io
import math
import pickle
import zipfile
from typing import Any

import numpy as np
import torch

_CHUNK_BYTES = 2**22
_DTYPES = {
    "DoubleStorage": torch.float64,
    "FloatStorage": torch.float32,
    "HalfStorage": torch.float16,
    "BFloat16Storage": torch.bfloat16,
    "LongStorage": torch.int64,
    "IntStorage": torch.int32,
    "ShortStorage": torch.int16,
    "CharStorage": torch.int8,
    "ByteStorage": torch.uint8,
    "BoolStorage": torch.bool,
}
_HARMLESS = {
    ("collections", "OrderedDict"): collections.OrderedDict,
    ("__builtin__", "set"): set,
    ("__builtin__", "bytes"): lambda: b"",
    ("_codecs", "encode"): lambda text, _: codecs.encode(text, "latin1"),
}


class UnusualContent(pickle.UnpicklingError):
    """The file holds something other than dense tensors of the usual types and plain data."""


class StoredTensor:
    """A tensor that is still in the file. Reading it to its end checks its checksum."""

    def __init__(self, storage: Any, offset: int, shape: Any, strides: Any, *unused: Any) -> None:
        self.archive, self.member, self.torch_dtype = storage
        self.offset = offset
        self.shape = tuple(shape)
        self.strides = tuple(strides)
        self.reader: Any = None

    def __len__(self) -> int:
        return self.shape[0]

    @property
    def dtype(self) -> np.dtype[Any]:
        return torch.empty(0, dtype=self.torch_dtype, device="cpu").numpy().dtype

    def read(self) -> torch.Tensor:
        with self.archive.open(self.member) as reader:
            flat = self._read(reader, self.archive.getinfo(self.member).file_size)
        return flat.as_strided(self.shape, self.strides, self.offset)

    def __getitem__(self, rows: slice) -> np.ndarray:
        """Some rows of a contiguous tensor. Reading them in order reads the file only once."""
        start, stop, _ = rows.indices(len(self))
        width = math.prod(self.shape[1:])
        size = self.torch_dtype.itemsize
        self.reader = self.reader or self.archive.open(self.member)
        self.reader.seek(size * (self.offset + start * width))
        flat = self._read(self.reader, size * (stop - start) * width)
        return flat.view(stop - start, *self.shape[1:]).numpy()

    def _read(self, reader: Any, count: int) -> torch.Tensor:
        flat = np.empty(count, np.uint8)
        for start in range(0, count, _CHUNK_BYTES):
            chunk = reader.read(min(_CHUNK_BYTES, count - start))
            flat[start : start + _CHUNK_BYTES] = np.frombuffer(chunk, np.uint8)
        if not count:
            return torch.empty(0, dtype=self.torch_dtype, device="cpu")
        return torch.from_numpy(flat).view(self.torch_dtype)


class _Unpickler(pickle.Unpickler):
    def __init__(self, archive: zipfile.ZipFile) -> None:
        self.archive = archive
        self.folder = archive.namelist()[0].partition("/")[0]
        if f"{self.folder}/data.pkl" not in archive.namelist():
            raise UnusualContent("data.pkl")
        super().__init__(io.BytesIO(archive.read(f"{self.folder}/data.pkl")), encoding="utf-8")

    def find_class(self, module: str, name: str) -> Any:
        if (module, name) == ("torch._utils", "_rebuild_tensor_v2"):
            return lambda *arguments: StoredTensor(*arguments)
        if module == "torch" and name in _DTYPES:
            return _DTYPES[name]
        if (module, name) in _HARMLESS:
            return _HARMLESS[module, name]
        raise UnusualContent(f"{module}.{name}")

    def persistent_load(self, key: Any) -> Any:
        _, dtype, number, *_ = key
        return self.archive, f"{self.folder}/data/{number}", dtype


def load_structure(archive: zipfile.ZipFile) -> Any:
    return _Unpickler(archive).load()
