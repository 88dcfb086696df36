"""Reads rows that are not stored as text: Parquet, and TensorFlow Datasets."""

import os
import re
from collections.abc import Mapping
from typing import Any

from arl_jax._utils import imports
from arl_jax.data.records import Located, check_columns, check_size
from arl_jax.errors import UsageError, first_line, unknown

# A version and a slice both hold colons: gsm8k:1.0.0:train[:10%].
_TFDS = re.compile(r"([^:]+(?::\d+\.[\d*]+\.[\d*]+)?)(?::(.+))?")


def parquet(path: str, most: int) -> Located:
  """Each row of a Parquet file that decompresses to at most `most` bytes."""
  imports.require("pyarrow", "parquet")
  import pyarrow
  import pyarrow.parquet

  size = number = 0
  try:
    # Opened here, since pyarrow would take s3://... for an address.
    with open(os.path.expanduser(path), "rb") as stream:
      file = pyarrow.parquet.ParquetFile(stream)
      check_columns(file.schema_arrow.names, path)
      groups = map(file.metadata.row_group, range(file.num_row_groups))
      check_size(sum(x.total_byte_size for x in groups), most, path)
      for batch in file.iter_batches(batch_size=256):
        # A value that repeats is stored once, so the sizes above can be far too low.
        check_size(size := size + batch.nbytes, most, path)
        for record in batch.to_pylist():
          number += 1
          yield f"{path}, row {number}", record
  except (pyarrow.ArrowException, OSError) as error:
    if cause := getattr(error, "strerror", None):
      raise UsageError(f"Cannot read {path}: {cause}. Check the path.") from None
    raise UsageError(f"{path} is not a whole Parquet file. Fetch it again.") from None


def tfds(spec: str, most: int) -> Located:
  """Each example of `NAME:SPLIT` or `FOLDER:SPLIT`, if within `most` bytes."""
  if not (match := _TFDS.fullmatch(spec)):
    raise UsageError(f"tfds:{spec} names no data set. Write it as tfds:gsm8k:test.")
  name, split = match[1], match[2] or "train"
  try:
    builder = _builder(name, most)
    for part in re.findall(r"(?:^|\+)\s*([\w-]+)", split):
      if part not in (*builder.info.splits, "all"):
        raise unknown(f"split of {name}", part, builder.info.splits)
    source = builder.as_data_source(split=split)
    examples = [_plain(source[i]) for i in range(len(source))]
  except UsageError:
    raise
  except Exception as error:  # TFDS has no base class of errors, and asserts on input.
    cause = first_line(error)
    raise UsageError(
      f"Cannot read tfds:{spec} ({type(error).__name__}: {cause}). It must be a data "
      "set of text that can be downloaded, or is prepared as array_record."
    ) from None
  for number, example in enumerate(examples, 1):
    yield f"tfds:{spec}, example {number}", example


def _builder(name: str, most: int) -> Any:
  """A data set that is ready to read."""
  import tensorflow_datasets as library

  folder = os.path.expanduser(name)
  if os.path.isfile(os.path.join(folder, "dataset_info.json")):
    builder = library.builder_from_directory(folder)
  else:
    known = library.list_builders(with_community_datasets=False)
    if (base := re.split("[/:]", name)[0]) not in known:
      hint = "Give a name from TFDS's catalog, or the folder with dataset_info.json."
      raise unknown("TFDS data set", base or name, known if base else (), hint)
    home = os.environ.get("TFDS_DATA_DIR")  # TFDS itself looks only once, on import.
    builder = library.builder(name, data_dir=home, file_format="array_record")
    if not builder.is_prepared():
      config = library.download.DownloadConfig(try_download_gcs=False)
      builder.download_and_prepare(download_config=config)
  check_size(builder.info.dataset_size, most, f"tfds:{name}")
  return builder


def _plain(value: Any) -> Any:
  """A value in Python's own types. TFDS gives bytes for text, and NumPy's numbers."""
  if hasattr(value, "tolist"):
    value = value.tolist()
  if isinstance(value, Mapping):
    return {key: _plain(x) for key, x in value.items()}
  if isinstance(value, list):
    return [_plain(x) for x in value]
  return value.decode() if isinstance(value, bytes) else value
