"""Conductances as one safetensors file, or as a folder of CSV files with one grid of devices in each."""

from __future__ import annotations

import csv
import io
import os
from collections.abc import Iterable, Mapping, Sequence
from pathlib import Path
from typing import Any
from urllib.parse import quote

import torch

from analognn._files import write, write_with
from analognn._tables import read_grid
from analognn._wording import suggest

FORMAT = "analognn conductances 1"
_TENSORS, _NUMBERS = ("target", "present", "scale"), ("first_row", "first_column", "range")
Shapes = Mapping[str, Sequence[tuple[int, int, int]]]  # of each layer's tiles


class Conductances(dict[str, list[dict[str, Any]]]):
    """What `read_conductances` gives: each layer's tiles, by its name."""

    def save(self, path: str | os.PathLike[str]) -> None:
        """Write one file if `path` ends in .safetensors, and otherwise a folder of CSV files.

        Raises:
            ValueError: The path has another extension, such as .csv.
            FileExistsError: The folder holds conductances already, which may be measured ones.
        """
        if (path := Path(path)).suffix == ".safetensors":
            self._save_tensors(path)
        elif path.suffix.lower() in (".csv", ".txt", ".xlsx", ".pt", ".npz"):
            raise ValueError(f"{path} is no .safetensors file. For CSV, name a folder: it gets a file for each array.")
        else:
            self._save_grids(path)

    def _save_tensors(self, path: Path) -> None:
        from safetensors.torch import save_file

        tensors = {
            f"{name}/{number}/{key}": tile[key].clone()
            if key in _TENSORS
            else torch.tensor(tile[key], dtype=torch.float64)
            for name, tiles in self.items()
            for number, tile in enumerate(tiles)
            for key in (*_TENSORS, *_NUMBERS)
            if tile[key] is not None
        }
        path.parent.mkdir(parents=True, exist_ok=True)
        write_with(path, lambda draft: save_file(tensors, draft, {"format": FORMAT, "unit": "microsiemens"}))

    def _save_grids(self, folder: Path) -> None:
        if existing := next(folder.glob("*.present.csv"), None):
            raise FileExistsError(f"{existing} exists, and may hold measurements. Save to a new folder.")
        folder.mkdir(parents=True, exist_ok=True)
        index: list[Sequence[Any]] = [("files", "planes", "rows", "columns", *_NUMBERS)]
        for name, tiles in self.items():
            for number, tile in enumerate(tiles):
                index.append((stem := _stem(name, number), *tile["target"].shape, *(tile[key] for key in _NUMBERS)))
                _write_csv(folder / f"{stem}.scale.csv", _numbers(tile["scale"][None]))
                for key in "target", "present":
                    for plane, grid in enumerate(tile[key]):
                        _write_csv(folder / f"{stem}.plane{plane}.{key}.csv", _numbers(grid))
        _write_csv(folder / "tiles.csv", index)


def _stem(name: str, number: int) -> str:
    """Fit for any file system, and never a formula to a spreadsheet."""
    return f"layer_{quote(name, safe='')}.tile{number}"


def _numbers(grid: torch.Tensor) -> Iterable[list[str]]:
    return ([f"{value:.9g}" for value in row] for row in grid.tolist())


def _write_csv(path: Path, rows: Iterable[Sequence[Any]]) -> None:
    csv.writer(text := io.StringIO()).writerows(rows)
    write(path, text.getvalue().encode())


def read_measured(path: str | os.PathLike[str], shapes: Shapes, decimal: str | None) -> dict[str, list[Any]]:
    """The tiles that a file or a folder gives a "present" for, and None for the others of their layers."""
    found = _read_grids(Path(path), shapes, decimal) if Path(path).is_dir() else _read_tensors(Path(path), shapes)
    if not any("present" in tile for tile in found.values()):
        example = f"{_stem(next(iter(shapes)), 0)}.plane0.present.csv" if Path(path).is_dir() else "LAYER/0/present"
        raise ValueError(f"{path} holds no measured conductances. Name them as `save` does, such as {example}.")
    tiles = {place: tile for place, tile in found.items() if "present" in tile}
    return {name: [tiles.get((name, at)) for at in range(len(shapes[name]))] for name, _ in tiles}


def _read_tensors(path: Path, shapes: Shapes) -> dict[tuple[str, int], dict[str, Any]]:
    from safetensors import SafetensorError, safe_open

    path.stat()  # for the usual error if it is not there
    known = {f"{name}/{at}": (name, at) for name, tiles in shapes.items() for at in range(len(tiles))}
    found: dict[tuple[str, int], dict[str, Any]] = {}
    try:
        with safe_open(path, "pt") as file:
            for entry in file.keys():  # noqa: SIM118 (it is no dict)
                tile, _, key = entry.rpartition("/")
                if tile not in known or key not in (*_TENSORS, *_NUMBERS):
                    hint = suggest(entry, [f"{one}/present" for one in known])
                    raise ValueError(f"{path} has {entry!r:.200}, which is of no tile of this network. {hint}")
                found.setdefault(known[tile], {})[key] = file.get_tensor(entry)
    except SafetensorError as error:
        raise ValueError(f"{path} is no safetensors file ({error}). For CSV files, give their folder.") from None
    return found


def _read_grids(folder: Path, shapes: Shapes, decimal: str | None) -> dict[tuple[str, int], dict[str, Any]]:
    known = {
        f"{_stem(name, at)}.plane{plane}.present.csv": (name, at, plane)
        for name, tiles in shapes.items()
        for at, shape in enumerate(tiles)
        for plane in range(shape[0])
    }
    found: dict[tuple[str, int], dict[str, Any]] = {}
    # The second test leaves out what macOS and Excel put beside a file.
    for file in sorted(one for one in folder.iterdir() if "present" in one.name.lower() and one.name[0] not in ".~"):
        if file.name not in known:
            raise ValueError(
                f"{file} is of no array of this network. Rename or move it. {suggest(file.name, list(known))}"
            )
        name, at, plane = known[file.name]
        shape, tile = shapes[name][at], found.setdefault((name, at), {})
        for key, path in (
            ("present", file),
            ("target", file.with_name(file.name.removesuffix("present.csv") + "target.csv")),
        ):
            if path.exists():
                planes = tile.setdefault(key, torch.full(shape, torch.nan, dtype=torch.float64))
                planes[plane] = torch.tensor(read_grid(path, *shape[1:], decimal), dtype=torch.float64)
    return found
