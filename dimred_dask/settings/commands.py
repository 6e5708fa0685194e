"""The settings that all jobs share, and those of the commands that fit nothing."""

import codecs
import re
from dataclasses import dataclass
from typing import Any

from dimred_dask.settings.declaring import (
    FLAG,
    Kind,
    Settings,
    choice,
    number,
    require,
    setting,
    text,
    whole,
)

AXES = re.compile(r"[1-9]\d*(,[1-9]\d*){0,2}")
IMAGE_SIZE = re.compile(r"[1-9]\d{0,3}x[1-9]\d{0,3}")


def codec_name(name: Any) -> str:
    try:
        b"".decode(name)
        return "utf-8-sig" if (known := codecs.lookup(name).name) == "utf-8" else known
    except LookupError:
        raise ValueError(name) from None


@dataclass(frozen=True)
class InputSettings(Settings):
    array: str | None = setting(
        None,
        text("NAME"),
        "The array to read, when IN is a group. Default: X, embedding, or its only table.",
    )
    labels: str | None = setting(
        None,
        text("NAME"),
        "An array in IN, a column of its obs, or the path of a Zarr array. Default: labels.",
    )
    missing: str | None = setting(
        None,
        choice("error", "mean", "skip"),
        "On NaN or infinity: stop, fill in the column's mean, or skip the row. "
        "Default: error, or what the model was fitted with.",
    )
    absent_chunks: str = setting(
        "error",
        choice("error", "fill"),
        "On rows with no stored chunk: stop, or read them as the array's fill value.",
    )
    normalize_total: float | None = setting(
        None,
        number(1e-30, 1e30),
        "First scale each row of counts to this sum. A model applies its own.",
    )
    log1p: bool = setting(False, FLAG, "Then take log(1 + value). A model applies its own.")


@dataclass(frozen=True)
class RunSettings(Settings):
    seed: int = setting(0, whole(0), "Seed of every random choice.")
    overwrite: bool = setting(False, FLAG, "Replace an earlier dimred result at OUT.")
    dry_run: bool = setting(False, FLAG, "Check the input, print the plan and write nothing.")


PICTURE_KINDS = (
    *("scatter", "variance", "loadings", "loss", "reconstructions"),
    *("path", "kept", "histogram", "rows"),
)


def _original_rows() -> Any:
    return setting(None, text("IN"), "The rows that were embedded. Default: the recorded input.")


@dataclass(frozen=True)
class EvaluateSettings(Settings):
    input: str | None = _original_rows()
    rows: int | None = setting(
        None, whole(3, 10_000), "Rows to sample. Default: 2,000, or fewer of a very large input."
    )
    seed: int = setting(0, whole(0), "Seed of the sample.")


@dataclass(frozen=True)
class PlotSettings(Settings):
    kind: str | None = setting(None, choice(*PICTURE_KINDS), "Default: what suits the method.")
    color: str | None = setting(
        None, text("NAME|none"), "Classes or values, found as --labels is. Default: the labels."
    )
    axes: str | None = setting(
        None,
        Kind(
            "N,N[,N]", "one to three numbers from 1", lambda v: require(bool(AXES.fullmatch(v)), v)
        ),
        "The embedding's columns to show, from 1. Three give a 3-D picture.",
    )
    title: str | None = setting(None, text("TEXT"), "Shown at the top.")
    input: str | None = _original_rows()
    overwrite: bool = setting(False, FLAG, "Replace a file that dimred did not make.")


@dataclass(frozen=True)
class ExportSettings(Settings):
    key: str | None = setting(
        None, text("NAME"), "The name in an AnnData store. Default: scanpy's, such as X_pca."
    )
    overwrite: bool = setting(False, FLAG, "Replace a file or an element of that name.")


@dataclass(frozen=True)
class IngestSettings(Settings):
    labels: str | None = setting(
        None,
        text("COLUMN|FILE"),
        "A column, or a .npy or IDX file with one label a row. Default: a column named label, "
        "or the labels that come with the source.",
    )
    row_ids: str | None = setting(
        None,
        text("COLUMN|none"),
        "The column that names the rows. Default: text, or a saved index.",
    )
    array: str | None = setting(
        None, text("NAME"), "Which of several: a sheet, an array of .npz or .h5ad, a list column."
    )
    separator: str | None = setting(
        None,
        choice(",", ";", "tab", "space", "|"),
        "Of a text file. Default: found from the file.",
    )
    decimal: str | None = setting(None, choice(".", ","), "The decimal mark. Default: found too.")
    encoding: str | None = setting(
        None, Kind("NAME", "an encoding, such as cp1250", codec_name), "Default: found too."
    )
    header: str | None = setting(
        None, choice("yes", "no"), "Whether a row names the columns. Default: found too."
    )
    skip_rows: int | None = setting(None, whole(0), "Lines to pass over first. Default: titles.")
    image_size: str | None = setting(
        None,
        Kind("WxH", "a size such as 64x64", lambda v: require(bool(IMAGE_SIZE.fullmatch(v)), v)),
        "Resize each image to this.",
    )
    split: str | None = setting(
        None, choice("train", "test", "all"), "The part of a torchvision data set. Default: train."
    )
    download_folder: str | None = setting(
        None,
        text("FOLDER"),
        "Where torchvision keeps its downloads. Default: datasets in torch's cache folder.",
    )
