"""Processes as a user would write them, from public names alone."""

import dataclasses

import equinox as eqx
import jax
import jax.numpy as jnp

import lmtheory as lt

ex = lt.extend


class Bandit(ex.AbstractProcess):
    """x is an arm and y its reward. Each task is a success rate for every arm."""

    rates: jax.Array
    num_tasks = property(lambda self: len(self.rates))

    def initial_state(self):
        return None

    def next_law(self, state, arm):
        return ex.Categorical(jnp.log(jnp.stack([1 - self.rates[:, arm], self.rates[:, arm]], 1)))

    def after_step(self, state, step):
        return None

    def subfamily(self, indices):
        return Bandit(self.rates[indices])

    def check_steps(self, steps):
        if (steps.x < 0).any() or (steps.x >= self.rates.shape[1]).any():
            raise ValueError("There is no such arm.")


class Controlled(ex.AbstractProcess):
    """An action x moves a hidden state, which then emits a normal y."""

    initial: jax.Array
    moves: jax.Array  # [task, action, state, next state]
    means: jax.Array  # [state]
    num_tasks = property(lambda self: len(self.initial))

    def initial_state(self):
        return self.initial

    def next_law(self, state, action):
        ahead = jnp.einsum("ki,kij->kj", state, self.moves[:, action])
        means = jnp.broadcast_to(self.means, ahead.shape)
        return ex.Normal(means, jnp.ones_like(means)).mixed(jnp.log(ahead))

    def hidden_moves(self, state, step):
        emitted = ex.Normal(self.means, jnp.ones_like(self.means)).log_prob(step.y)
        return jnp.log(self.moves[:, step.x]) + emitted[None, None]

    def step_log_probs(self, state, step):
        return jnp.log(self._joint(state, step).sum(axis=1))

    def after_step(self, state, step):
        return (joint := self._joint(state, step)) / joint.sum(axis=1, keepdims=True)

    def log_beliefs(self, state):
        return jnp.log(state)

    def _joint(self, state, step):
        return jnp.einsum("ki,kij->kj", state, jnp.exp(self.hidden_moves(state, step)))


class Stumps(ex.AbstractProcess):
    """Trees of depth 1: each task splits at 0 on its coordinate, with standard normal leaves.

    There is no noise, so a leaf that has been seen is a point mass. The state is the history.
    """

    coordinates: jax.Array
    room: int = eqx.field(static=True, default=8)
    num_tasks = property(lambda self: len(self.coordinates))

    def initial_state(self):
        return jnp.zeros((self.num_tasks, self.room)), jnp.zeros(self.room), jnp.int32(0)

    def next_law(self, state, x):
        sides, ys, _ = state
        same = sides == self._sides(x)[:, None]
        seen = same.any(axis=1)
        return ex.Moments(jnp.where(seen, ys[same.argmax(axis=1)], 0.0), jnp.where(seen, 0.0, 1.0))

    def step_hits(self, state, step):
        law = self.next_law(state, step.x)
        return (law.variance == 0) & (law.mean == step.y)

    def step_log_probs(self, state, step):
        fresh = ex.Normal(jnp.zeros(()), jnp.ones(())).log_prob(step.y)
        old = jnp.where(self.step_hits(state, step), 0.0, -jnp.inf)
        return jnp.where(self.next_law(state, step.x).variance == 0, old, fresh)

    def after_step(self, state, step):
        sides, ys, n = state
        return sides.at[:, n].set(self._sides(step.x)), ys.at[n].set(step.y), n + 1

    def sized_for(self, length):
        return Stumps(self.coordinates, min(length, self.room))

    def length_limit(self):
        return self.room, "Give Stumps more room."

    def _sides(self, x):
        return jnp.where(x[self.coordinates] > 0, 1.0, -1.0)


class Clusters(ex.AbstractProcess):
    """Each task has a centre for each label, and x is drawn round one, so x is evidence too."""

    centres: jax.Array  # [task, label]
    num_tasks = property(lambda self: len(self.centres))
    explains_inputs = True

    def initial_state(self):
        return None

    def next_law(self, state, x):
        near = ex.Normal(self.centres, jnp.ones_like(self.centres)).log_prob(x)
        return ex.Categorical(near - jnp.log(self.centres.shape[1]))

    def after_step(self, state, step):
        return None

    def subfamily(self, indices):
        return Clusters(self.centres[indices])


class Signed(lt.AbstractTasks):
    """q(x) = initial @ edges[x1] @ ... @ final, where any entry may be negative."""

    initial: jax.Array
    edges: jax.Array
    final: jax.Array
    num_tasks = property(lambda self: len(self.initial))
    vocab_size = property(lambda self: self.edges.shape[1])

    def initial_state(self):
        return self.initial

    def next_log_probs(self, state):
        return jnp.log(jnp.einsum("ki,kvij,kj->kv", state, self.edges, self.final))

    def advance(self, state, token):
        state = jnp.einsum("ki,kij->kj", state, self.edges[:, token])
        return state / jnp.sum(state * self.final, axis=1, keepdims=True)


class Edges(lt.AbstractTasks):
    """An HMM that states its hidden moves, and names no solver."""

    log_initial: jax.Array
    log_edges: jax.Array
    num_tasks = property(lambda self: len(self.log_initial))
    vocab_size = property(lambda self: self.log_edges.shape[1])

    def initial_state(self):
        return self.log_initial

    def next_log_probs(self, state):
        return jax.nn.logsumexp(state[:, None, :, None] + self.log_edges, axis=(2, 3))

    def advance(self, state, token):
        return jax.nn.log_softmax(jax.nn.logsumexp(state[..., None] + self.log_edges[:, token], 1))

    def log_beliefs(self, state):
        return state

    def hidden_moves(self, state, step):
        return self.log_edges[:, step.y]


class FastEdges(Edges):
    def choose_solver(self, execution):
        return ex.HMMSolver.of_edges(self, execution, self.log_initial, self.log_edges)


class Copier(lt.AbstractTasks):
    """Each token repeats the one `lag` places back, or is a coin. Its state is the whole text."""

    lag: int = eqx.field(static=True)
    room: int = eqx.field(static=True)
    num_tasks, vocab_size = 1, 2

    def initial_state(self):
        return jnp.zeros((1, self.room), jnp.int32), jnp.zeros(1, jnp.int32)

    def next_log_probs(self, state):
        text, n = state[0][0], state[1][0]
        old = jax.nn.one_hot(text[n - self.lag], 2)
        return jnp.log(jnp.where(n >= self.lag, 0.8 * old + 0.1, 0.5))[None]

    def advance(self, state, token):
        return state[0].at[0, state[1][0]].set(token.astype(jnp.int32)), state[1] + 1

    def sized_for(self, length):
        return dataclasses.replace(self, room=min(self.room, max(length, 1)))

    def length_limit(self):
        return self.room, "Give Copier more room."
