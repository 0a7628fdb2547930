"""The order in which the coordinator asks for the parties' operations, under each protocol."""

from functools import cached_property, partial
from itertools import pairwise

import numpy as np

from fedmerit.core.registry import setting_name
from fedmerit.models.training.records import State
from fedmerit.vertical.crypto import paillier, secret_sharing
from fedmerit.vertical.mail import Arrays, PartyReply
from fedmerit.vertical.party.operations import Growth, Span
from fedmerit.vertical.queries import PartyOperation
from fedmerit.vertical.rounds import VerticalRounds
from fedmerit.vertical.split_network import precision_of, top_layers

# Adam's step, over that of the horizontal schedule.
_RATE_SCALE = 0.3
# Under encryption every bin of every node costs a decryption.
_USUAL_BINS = 32


class SplitRounds(VerticalRounds):
    """Split training and VFB2. The encrypted protocols change only how the steps are taken."""

    def train(self, base: PartyOperation, number: int, rounds: int) -> None:
        step = self.context.step(number, rounds)
        if self.context.training.learning_rate is None:
            step = step.model_copy(update={"learning_rate": _RATE_SCALE * step.learning_rate})
        form = self.context.settings.get("gradient", "sgd")
        passes = [(step, None if form == "sgd" else form)]
        if form == "svrg":
            passes.insert(0, (step.model_copy(update={"epochs": 1}), "snapshot"))
        for own, reduction in passes:
            steps, length = own.steps(self.people), (self._staleness + 1) // 2 or 1
            spans = [(start, min(start + length, steps)) for start in range(0, steps, length)]
            request = base.model_copy(update={"step": own, "variance_reduction": reduction})
            self.take_steps(request, [None, *spans, None])

    def take_steps(self, base: PartyOperation, spans: list[Span]) -> None:
        """With staleness, the label holder works on one span while the others learn from the last.

        They also embed the next, so an embedding misses at most two spans of updates, less one. The
        schedule is fixed, not a race, so that the result can be repeated.
        """
        if self._staleness:
            padded = [None, *spans, None]
            for done, current, coming in zip(padded, padded[1:], padded[2:], strict=False):
                self._exchange(base, done, current, coming)
            return
        for done, coming in pairwise(spans):
            self._exchange(base, done, None, coming)
            if coming:
                self._exchange(base, None, coming, None)

    def judge(self, request: PartyOperation) -> PartyReply:
        rows = request.count.rows if request.count else "validation"
        self.router.ask_all(request.to("send embeddings", count=None, rows=rows), "state")
        return self.router.ask_holder(request, "state", "embeddings to score")

    def tensors(self, state: State) -> Arrays:
        clear, stored, holder = self.exported(state), self.stored, self.roles.label_holder
        top = top_layers(stored.model, np.zeros(stored.target.outputs))
        tensors = {name: clear[holder].numbers(name, *like.shape) for name, like in top.items()}
        for index, (party, inputs) in enumerate(stored.inputs.items()):
            tensors[f"party.{index}"] = clear[party].numbers("first", inputs, len(top["bias.0"]))
        return {name: own.astype(precision_of(stored.model)) for name, own in tensors.items()}

    @property
    def people(self) -> int:
        """Those trained on."""
        return self.plan.sites[self.roles.label_holder].rows_train

    @property
    def _staleness(self) -> int:
        return self.context.options.option("staleness")

    def _exchange(self, base: PartyOperation, done: Span, current: Span, coming: Span) -> None:
        router, holder, requests = self.router, self.roles.label_holder, {}
        if done or coming:
            request = base.to("passive step", backward=done, forward=coming)
            topics = ("state", "gradients") if done else ("state",)
            requests = {p: router.addressed(p, request, *topics) for p in self.roles.passive}
        if current:
            request = base.to("active step", backward=current)
            requests[holder] = router.addressed(holder, request, "state", "embeddings", "mask sum")
        router.exchange(requests)
        if coming and self.roles.masked:
            router.ask(self.roles.passive[:1], base.to("sum masks", forward=coming), "masks")


class PaillierRounds(SplitRounds):
    @cached_property
    def _key(self) -> paillier.KeyHolder:
        return paillier.KeyHolder()

    def take_steps(self, base: PartyOperation, spans: list[Span]) -> None:
        router, key = self.router, {"key": self._key.public_key}
        arrays = dict.fromkeys(self.roles.parties, key)
        for done, coming in pairwise(spans):
            update = partial(base.to, "update and encrypt", backward=done, forward=coming)
            router.ask_each({p: update(arrays=own) for p, own in arrays.items()}, "state", "masks")
            if coming:
                router.ask_holder(base.to("sum residuals", arrays=key), "scores")
                request = base.to("encrypted gradient", backward=coming, arrays=key)
                for party, clear in router.ask_all(request, "residuals").items():
                    arrays[party] = key | {"masked": self._decrypted(clear, len(base.coalitions))}

    def _decrypted(self, clear: PartyReply, coalitions: int) -> np.ndarray:
        columns = self.stored.inputs[clear.party] + (clear.party == self.roles.label_holder)
        masked = clear.numbers("masked", *paillier.shape_as_bytes(columns, coalitions))
        if masked.dtype != np.uint8:
            raise clear.malformed()
        return self._key.decrypt(masked)


class SecureMlRounds(SplitRounds):
    def take_steps(self, base: PartyOperation, spans: list[Span]) -> None:
        batches = -(-self.people // self.context.training.batch_size)
        for done, coming in pairwise(spans):
            request = base.to("update and share", backward=done, forward=coming)
            self.router.ask_all(request, "state", "gradients")
            if coming:
                rows = self.people // batches + (coming[0] % batches < self.people % batches)
                while not self._serve(base, rows):
                    pass

    def _serve(self, base: PartyOperation, rows: int) -> bool:
        """False if a server was restarted on the way. Its triples are then never used again."""
        servers, is_binary = self.roles.servers, self.plan.task == "binary"
        columns = sum(self.stored.inputs.values()) + 1
        dealt = secret_sharing.deal(rows, columns, len(base.coalitions), is_binary)
        requests = (base.to("server step", arrays=own) for own in dealt)
        self.router.ask_each(dict(zip(servers, requests, strict=True)), "shares")
        for _ in range(secret_sharing.openings(is_binary)):
            clear = self.router.ask(servers, base.to("server step"), "opening")
            if any("restarted" in found.arrays for found in clear.values()):
                return False
        return True


class BoostingRounds(VerticalRounds):
    """In the clear or under SecureBoost."""

    def train(self, base: PartyOperation, number: int, rounds: int) -> None:
        settings = {name: self.context.settings[setting_name(name)] for name in Growth.model_fields}
        if "bins" not in map(setting_name, self.context.training.set):
            settings["bins"] = _USUAL_BINS
        base, trees = base.to("start tree", growth=Growth(**settings)), self.stored.model.trees
        for _ in range(-(-trees * (number - 1) // rounds), -(-trees * number // rounds)):
            started = self.router.ask_holder(base, "state")
            if not started.numbers("growing", len(base.coalitions)).any():
                break
            self._grow(base)

    def _grow(self, base: PartyOperation) -> None:
        router, sides, choices = self.router, list[str](), []
        for level in range(self.stored.model.depth):
            choices.append(f"choices {level}")
            router.ask_all(base.to("offer splits", level=level), "gradients", "public key", *sides)
            topics = "own gradients", "private key", "offers", *sides
            router.ask_holder(base.to("choose splits", level=level), *topics)
            router.ask_all(base.to("apply splits", level=level), choices[-1], *sides)
            sides.append(f"sides {level}")
        router.ask_all(base.to("finish tree"), "state", "own gradients", "idle", *sides, *choices)

    def judge(self, request: PartyOperation) -> PartyReply:
        return self.router.ask_holder(request, "state")

    def tensors(self, state: State) -> Arrays:
        clear, stored = self.exported(state), self.stored
        holder, outputs = clear[self.roles.label_holder], stored.target.outputs
        kept, leaves = len(holder.arrays.get("leaves", ())), 2**stored.model.depth
        shape = len(holder.arrays.get("splits", ())), outputs, leaves - 1, 2
        splits = (clear[party].numbers("splits", *shape)[:kept] for party in stored.parties)
        return {
            "bias.0": holder.numbers("bias.0", outputs),
            "leaves": holder.numbers("leaves", kept, outputs, leaves),
            **{f"party.{index}": own for index, own in enumerate(splits)},
        }
