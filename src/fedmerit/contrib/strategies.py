"""The less used strategies: those that even out the sites' losses, and those with personal models."""

import numpy as np

from fedmerit.models.sgd.strategies import ClientUpdates, FedAvg, Job, ServerState, average

# Below this, APFL's mixture would move too little to show its gradient, and alpha could never grow again.
_LEAST_ALPHA = 0.05


def with_rows(array: np.ndarray, places: np.ndarray, rows: np.ndarray) -> np.ndarray:
    changed = array.copy()
    changed[places] = rows
    return changed


class Agnostic(FedAvg):
    """Mohri et al. 2019. A site's local update stands for its gradient.

    The sites train "iterate"; the shared model is its running average.
    """

    needs_start_losses = True

    def start(self, initial: np.ndarray, members: int) -> ServerState:
        return {"models": initial, "iterate": initial, "own.weights": np.full(members, 1 / members)}

    def jobs(self, state: ServerState, places: np.ndarray) -> list[list[Job]]:
        return [[Job(state["iterate"])]] * len(places)

    def aggregate(self, state: ServerState, done: ClientUpdates) -> ServerState:
        weights = state["own.weights"]
        iterate = average(state["iterate"], done.models[:, 0], weights[done.places])
        # An absent site has no loss to compare, so it counts as average.
        excess = with_rows(0 * weights, done.places, done.start_losses - done.start_losses.mean())
        averaged = max(1, done.number - int(self.settings["burn-in"] * self.rounds))
        return {
            "models": state["models"] + (iterate - state["models"].astype(float)) / averaged,
            "iterate": iterate,
            "own.weights": onto_simplex(weights + self.settings["ascent"] * excess),
        }


def onto_simplex(point: np.ndarray) -> np.ndarray:
    """The nearest non-negative vector that sums to one.

    >>> onto_simplex(np.array([1.0, 0.5, -1.0]))
    array([0.75, 0.25, 0.  ])
    """
    shifts = (np.sort(point)[::-1].cumsum() - 1) / np.arange(1, len(point) + 1)
    return (point - shifts.max()).clip(0)


class QFedAvg(FedAvg):
    """Li et al. 2020b, with the article's sums divided through by L and by the largest loss."""

    needs_start_losses = True

    def aggregate(self, state: ServerState, done: ClientUpdates) -> ServerState:
        q, deltas, losses = self.settings["q"], done.deltas, done.start_losses + 1e-10
        weights = done.weights * (losses / losses.max()) ** q
        # The article's L = 1/rate suits one local step. After many, it all but stops learning.
        lipschitz = 1 / (done.rate * self.settings.get("steps", done.steps))
        curvature = q * lipschitz * np.square(deltas[:, self.trainable]).sum(axis=1) / losses
        step = np.einsum("n,np->p", weights, deltas)
        damping = np.where(self.trainable, weights @ (1 + curvature), weights.sum())
        return {"models": state["models"] + step / damping}


class Apfl(FedAvg):
    """Deng et al. 2020: each site uses the mixture m = alpha v + (1 - alpha) w.

    With w held for a round, the step v <- v - rate alpha grad F(m) is plain SGD on m at alpha squared
    times the rate. So the shared loop trains m, and v and alpha are read off its movement.
    """

    def start(self, initial: np.ndarray, members: int) -> ServerState:
        local, alphas = np.tile(initial, (members, 1)), np.full(members, self.settings["alpha"])
        return {"models": initial, "own.local": local, "own.alphas": alphas}

    def jobs(self, state: ServerState, places: np.ndarray) -> list[list[Job]]:
        mixtures = self.personal(state)
        scales = self.rate_scale * state["own.alphas"].clip(_LEAST_ALPHA) ** 2
        return [[Job(state["models"]), Job(mixtures[i], rate_scale=scales[i])] for i in places]

    def aggregate(self, state: ServerState, done: ClientUpdates) -> ServerState:
        local, alphas = state["own.local"][done.places], state["own.alphas"][done.places]
        moved = np.subtract(done.models[:, 1], done.starts[:, 1], dtype=float)
        descent = moved / alphas.clip(_LEAST_ALPHA)[:, None] ** 2
        toward_own = ((local - state["models"]) * descent)[:, self.trainable].sum(axis=1)
        local = np.where(self.trainable, local + alphas[:, None] * descent, done.models[:, 1])
        alphas = (alphas + self.settings["adaptive"] * toward_own / done.steps).clip(0, 1)
        return super().aggregate(state, done) | {
            "own.local": with_rows(state["own.local"], done.places, local),
            "own.alphas": with_rows(state["own.alphas"], done.places, alphas),
        }

    def personal(self, state: ServerState) -> np.ndarray:
        alphas = state["own.alphas"][:, None]
        return (alphas * state["own.local"] + (1 - alphas) * state["models"]).astype(np.float32)


class Ditto(FedAvg):
    """Li et al. 2021: beside FedAvg's model, one for each site that a proximal term keeps near it."""

    def start(self, initial: np.ndarray, members: int) -> ServerState:
        return {"models": initial, "own.models": np.tile(initial, (members, 1))}

    def jobs(self, state: ServerState, places: np.ndarray) -> list[list[Job]]:
        shared, proximal, own = state["models"], self.settings["lambda"], state["own.models"]
        return [[Job(shared), Job(own[i], shared, proximal, None, self.rate_scale)] for i in places]

    def aggregate(self, state: ServerState, done: ClientUpdates) -> ServerState:
        own = with_rows(state["own.models"], done.places, done.models[:, 1])
        return super().aggregate(state, done) | {"own.models": own}


class FedAmp(FedAvg):
    """Huang et al. 2021, as is `HeurFedAmp`. The shared model is the average of the sites' own."""

    def start(self, initial: np.ndarray, members: int) -> ServerState:
        return {"models": initial, "own.models": np.tile(initial, (members, 1))}

    def jobs(self, state: ServerState, places: np.ndarray) -> list[list[Job]]:
        own = state["own.models"].astype(float)
        mixtures = self.mixing(own[:, self.trainable])[places] @ own if len(own) > 1 else own
        return [[Job(m, m, self.settings["mu"])] for m in mixtures.astype(np.float32)]

    def aggregate(self, state: ServerState, done: ClientUpdates) -> ServerState:
        own = with_rows(state["own.models"], done.places, done.models[:, 0])
        return {"models": average(state["models"], own, done.member_weights), "own.models": own}

    def mixing(self, models: np.ndarray) -> np.ndarray:
        """Row i weighs each model in the mixture that site i starts from."""
        distances = _squared_distances(models)
        nearness = np.exp(-distances / self.settings.get("sigma", _scale(distances)))
        most = 1 / (1 + nearness.sum(axis=1).max())
        weights = nearness * min(self.settings.get("attention", 1), most)
        return weights + np.diag(1 - weights.sum(axis=1))


class HeurFedAmp(FedAmp):
    def mixing(self, models: np.ndarray) -> np.ndarray:
        directions = models / np.linalg.norm(models, axis=1, keepdims=True).clip(1e-30)
        distances = _squared_distances(directions) / 2  # One less the cosine.
        excess = np.nan_to_num(distances - distances.min(axis=1, keepdims=True), posinf=0)
        sigma = self.settings.get("sigma", 1 / _scale(distances))
        others = np.exp(-sigma * excess) * np.isfinite(distances)
        keep = self.settings["keep"]
        return keep * np.eye(len(models)) + (1 - keep) * others / others.sum(axis=1, keepdims=True)


def _squared_distances(models: np.ndarray) -> np.ndarray:
    """Infinite on the diagonal."""
    centred = models - models.mean(axis=0)
    products = centred @ centred.T
    distances = (products.diagonal()[:, None] + products.diagonal() - 2 * products).clip(0)
    np.fill_diagonal(distances, np.inf)
    return distances


def _scale(distances: np.ndarray) -> float:
    return max(2 * float(np.median(distances.min(axis=1))), 1e-12)


class FedPer(FedAvg):
    """Arivazhagan et al. 2019. The shared model's last layers are the average of the sites' own."""

    def start(self, initial: np.ndarray, members: int) -> ServerState:
        return {"models": initial, "own.heads": np.tile(initial[self._is_head], (members, 1))}

    def jobs(self, state: ServerState, places: np.ndarray) -> list[list[Job]]:
        return [[Job(model, rate_scale=self.rate_scale)] for model in self.personal(state)[places]]

    def aggregate(self, state: ServerState, done: ClientUpdates) -> ServerState:
        heads = with_rows(state["own.heads"], done.places, done.models[:, 0, self._is_head])
        return super().aggregate(state, done) | {"own.heads": heads}

    def personal(self, state: ServerState) -> np.ndarray:
        models = np.tile(state["models"], (len(state["own.heads"]), 1))
        models[:, self._is_head] = state["own.heads"]
        return models

    @property
    def _is_head(self) -> np.ndarray:
        return self.layers < self.settings["layers"]
