"""Opens a run in one process of several, without the others taking part."""

import re
from typing import Any

import jax
import numpy as np
import orbax.checkpoint as orbax
import orbax.checkpoint.experimental.v1 as ocp
from jax.sharding import Mesh

from arl_jax import sharding
from arl_jax.errors import UsageError
from arl_jax.learn.origin import abstract_weights
from arl_jax.models.interface import Model, Params
from arl_jax.run.storage import trained
from arl_jax.run.storage.folder import CHECKPOINTS


def mesh() -> Mesh:
  """A mesh of this process's first device."""
  return Mesh(np.reshape(jax.local_devices()[:1], (1, 1, 1)), sharding.AXES)


def find(workdir: str) -> trained.Trained:
  """`trained.find`, without its barriers."""
  context = ocp.Context()
  context.multiprocessing.primary_host = jax.process_index()
  context.multiprocessing.active_processes = {jax.process_index()}
  with context:
    return trained.find(workdir)


def weights(run: trained.Trained, model: Model, mesh: Mesh) -> Params:
  """The policy's weights, of the seed that the run's `eval.member` names."""
  # Orbax's checkpointer counts its loads, and names later barriers by that count. After
  # a load by one host alone the next save would hang, so its handler is used directly.
  path = run.folder.path / CHECKPOINTS / str(run.step) / "weights"
  handler = orbax.PyTreeCheckpointHandler()

  def place(keys: Any, like: jax.ShapeDtypeStruct) -> jax.Array:
    x = by_name[jax.tree_util.keystr(keys, simple=True, separator=".")]
    x = x[run.config.eval.member] if run.config.seeds > 1 else x
    return jax.device_put(x, like.sharding)

  try:
    on_host = orbax.RestoreArgs(restore_type=np.ndarray)
    wanted = dict.fromkeys(handler.metadata(path).tree, on_host)
    stored = handler.restore(path, args=orbax.args.PyTreeRestore(restore_args=wanted))
    by_name = {re.sub(r"^(params|frozen)\.", "", name): x for name, x in stored.items()}
    like = abstract_weights(model, mesh, run.config.algo.has_critic)
    return jax.tree.map_with_path(place, like)
  except (ValueError, KeyError, OSError) as error:
    raise UsageError(
      f"Checkpoint {path.parent} is damaged or does not fit the model: "
      f"{str(error).strip().splitlines()[0][:200]}. Move it away to use an older one."
    ) from None
