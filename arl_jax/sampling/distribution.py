"""From hidden states to log-probabilities: one function for sampler and learner."""

import dataclasses
from collections.abc import Callable, Sequence
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np

from arl_jax.models import products
from arl_jax.trajectory import Allowed, Support

# Finite, so that 0 * log(0) and its gradient are 0 and an empty set gives no NaN.
_EXCLUDED = -1e30


@dataclasses.dataclass(frozen=True)
class Distribution:
  """The softmax over an allowed set, in float32 whatever the model's dtype.

  It has a column for each of the model's outputs or, given an alphabet, only for those.

  Attributes:
    vocab_size: Outputs from this id on have no token, and are never allowed.
    stop_ids: What `Support.ANY_BUT_STOP` leaves out.
    temperature: Divides the logits.
    alphabet: Sorted ids that include every listed choice, if all sets are listed.
  """

  vocab_size: int
  stop_ids: Sequence[int]
  temperature: float = 1.0
  alphabet: np.ndarray | None = None

  def head(self, output_matrix: jax.Array) -> jax.Array:
    """`[columns, width]`, from a model's `[vocabulary, width]` matrix."""
    return output_matrix if self.alphabet is None else output_matrix[self.alphabet]

  def log_probs(
    self, head: jax.Array, hidden: jax.Array, allowed: Allowed
  ) -> jax.Array:
    """`[..., columns]` for `[..., width]` hidden states."""
    return jax.nn.log_softmax(self._logits(head, hidden, allowed))

  def sample(
    self,
    keys: jax.Array,
    head: jax.Array,
    hidden: jax.Array,
    allowed: Allowed,
    reweight: Callable[[jax.Array], jax.Array] = lambda probs: probs,
  ) -> tuple[jax.Array, jax.Array]:
    """For each of R rows and its key, a token and its log-probability.

    `reweight` changes the `[R, columns]` probabilities that the draw uses.
    """
    log_probs = self.log_probs(head, hidden, allowed)
    if (mesh := jax.sharding.get_abstract_mesh()).manual_axes and mesh.auto_axes:
      # A search of a split vocabulary could make all data shards wait for one another.
      log_probs = jax.lax.with_sharding_constraint(log_probs, jax.P())
    # One uniform draw and a running sum cost less than a Gumbel draw for each column.
    probs = reweight(jnp.exp(log_probs))
    below = jnp.cumsum(probs, -1)
    threshold = jax.vmap(jax.random.uniform)(keys)[:, None] * below[:, -1:]
    # The first column past the threshold. If rounding or a NaN leaves none, the
    # token is still an allowed one.
    past = (below > threshold) & (probs > 0)
    column = jnp.argmax(self._mask(allowed, len(head)) * (1 + past), -1)
    token = column if self.alphabet is None else jnp.asarray(self.alphabet)[column]
    return token.astype(jnp.int32), _pick(log_probs, column)

  def score(
    self, head: jax.Array, hidden: jax.Array, allowed: Allowed, ids: jax.Array
  ) -> tuple[jax.Array, jax.Array]:
    """The log-probabilities of `[...]` ids, and the entropies of their sets."""
    flat = jax.tree.map(lambda x: jax.lax.collapse(x, 0, ids.ndim), (hidden, allowed))
    scored = _scored(self._logits(head, *flat), self.columns(ids.ravel()))
    return scored[0].reshape(ids.shape), scored[1].reshape(ids.shape)

  def columns(self, ids: jax.Array) -> jax.Array:
    """The column of each token id."""
    if self.alphabet is None:
      return ids
    return jnp.asarray(np.searchsorted(self.alphabet, range(self.vocab_size)))[ids]

  def _logits(self, head: jax.Array, hidden: jax.Array, allowed: Allowed) -> jax.Array:
    logits = products.project(hidden, head, jnp.float32) / self.temperature
    return jnp.where(self._mask(allowed, len(head)), logits, _EXCLUDED)

  def _mask(self, allowed: Allowed, columns: int) -> jax.Array:
    def mark(choices: jax.Array) -> jax.Array:
      places = jnp.where(choices >= 0, self.columns(choices), columns)
      return jnp.zeros(columns, bool).at[places].set(True, mode="drop")

    listed = jnp.vectorize(mark, signature="(e)->(c)")(allowed.choices)
    if self.alphabet is not None:
      return listed
    ids, support = np.arange(columns), allowed.support[..., None]
    barred = (support == Support.ANY_BUT_STOP) & np.isin(ids, self.stop_ids)
    return jnp.where(
      support == Support.LISTED, listed, (ids < self.vocab_size) & ~barred
    )


@jax.custom_vjp
def _scored(logits: jax.Array, column: jax.Array) -> tuple[jax.Array, jax.Array]:
  """For `[n, columns]` logits, one column's log-probability and the entropy."""
  return _score(logits, column)[0]


def _score(logits: jax.Array, column: jax.Array) -> tuple[Any, Any]:
  top = logits.max(-1)
  weights = jnp.exp(shifted := logits - top[:, None])
  log_total = jnp.log(total := weights.sum(-1))
  entropy = log_total - jnp.sum(weights * shifted, -1) / total
  log_prob = _pick(shifted, column) - log_total
  return (log_prob, entropy), (shifted, column, log_total, entropy)


def _to_logits(kept: Any, pulled: Any) -> tuple[jax.Array, None]:
  """The gradient in one pass over the logits, where autodiff makes several."""
  column, log_total, entropy, a, b = (x[:, None] for x in (*kept[1:], *pulled))
  log_probs, picked = kept[0] - log_total, jnp.arange(kept[0].shape[1]) == column
  return a * picked - jnp.exp(log_probs) * (a + b * (log_probs + entropy)), None


_scored.defvjp(_score, _to_logits)


def _pick(log_probs: jax.Array, column: jax.Array) -> jax.Array:
  return jnp.take_along_axis(log_probs, column[..., None], -1, mode="clip")[..., 0]
