"""The engine: it gives each pass a route, checks that route by effect, and keeps the reason."""

import gc
from collections import Counter, defaultdict
from collections.abc import Callable, Sequence
from dataclasses import replace
from functools import cached_property
from itertools import chain, islice
from typing import Any, NamedTuple, TypeVar

import torch
from jaxtyping import Float
from torch import Tensor

from anchorlens.core.errors import ModelError, option_name
from anchorlens.core.progress import Meter
from anchorlens.core.settings import HookSite, Mode, Site
from anchorlens.engine.decoding import Request, Response, StopRule, usual_length
from anchorlens.engine.fusion import FUSED, needs_own_attention, sites_steered, sites_used
from anchorlens.engine.gradients import allowing_gradients, with_ordinary_tensors
from anchorlens.engine.memory import SHORT_ROWS, capacity, choose_sizes
from anchorlens.engine.passes import Block, Edit, Noise, Overwrite, Pass, Push, Steering, alike
from anchorlens.engine.readouts import Activations, Gradient, LogProbability, Readout
from anchorlens.engine.rows import Ids, PrefixRows, WholeRows
from anchorlens.engine.spans import Merged, ReadAhead, in_portions, merge_prefixes
from anchorlens.engine.sweep import LayerSweep
from anchorlens.engine.tree import Tree, is_masked_in_part
from anchorlens.hooks.wiring import EMBEDDING
from anchorlens.models.adapter import Adapter
from anchorlens.models.checks import BLOCKED, Checker
from anchorlens.models.failures import is_out_of_memory
from anchorlens.models.fusing import fuse
from anchorlens.models.twin import CannotFuse
from anchorlens.models.user_hooks import UserHooks
from anchorlens.models.versions import minor_version

Result = TypeVar("Result")
Route = Tree | PrefixRows
# A route's name, and each faster one with why it declined. Fused attention is listed if it declined.
RouteChoice = tuple[str, tuple[tuple[str, str], ...]]

_FASTEST_FIRST: tuple[type[Route], ...] = (Tree, LayerSweep, PrefixRows, WholeRows)
_HAS_HOOKS = "the model has hooks of its own"
_USUAL_SITE: HookSite = "resid_post"


class _Trial(NamedTuple):
    """A route to check by effect, and the site that it reads or edits."""

    kind: type[Route]
    is_fused: bool = False
    site: str = _USUAL_SITE
    edit: type[Push | Block] | None = None  # one that the tree carries in its nodes


class Engine:
    """The one door to a model: `run`, `generate` and `score`. Every route gives the same result up to rounding.

    A model on which knockout in `mode` does not work is refused. A batch has at most `batch_tokens` new tokens.
    `choices` counts the sequences that took each route, and `meter` says how far the current call has come.
    If `ahead` is set, `score` reads its passes on the way, and `means` does not compute them again.
    """

    def __init__(self, adapter: Adapter, *, mode: Mode = "mask", batch_tokens: int | None = None) -> None:
        self.adapter = adapter
        self.mode = mode
        self.choices: Counter[RouteChoice] = Counter()
        self.sizes = choose_sizes(adapter)
        self._budget = batch_tokens or self.sizes.batch_tokens
        self._halvings = 0  # how often memory has run out
        self._failures: dict[_Trial, str | None] = {}  # how each fails on this model
        self._expected: dict[tuple[object, ...], Tensor] = {}  # what whole rows give in the trials
        self.checker = Checker(adapter)
        self.meter = Meter()
        # Unlike `sizes.capacity` it ignores free memory, so shards that it sized are cut the same way again.
        self.capacity = capacity(adapter.token_bytes, adapter.device)
        self.checker.lora()
        self.checker.knockout(mode)
        self.refresh()
        failure = None if self.user_hooks.active else self._failure(_Trial(PrefixRows))
        if failure:  # generation cannot do without a KV cache
            cause = ""
            if minor_version("transformer-lens") < (4, 0) and minor_version("transformers") >= (5, 24):
                cause = ", as happens to the 3.9 bridge with transformers 5.24 or later"
            raise self.checker.refusal(f"with a KV cache {failure}{cause}")

    def refresh(self) -> None:
        """Look at the model again, whose owner may have changed it."""
        self.user_hooks = UserHooks(self.adapter).try_out(self.checker.rows[0])
        vars(self).pop("_fused", None)
        self._expected.clear()
        self.ahead: ReadAhead | None = None
        self.release()

    def release(self) -> None:
        """Free all cached keys and values."""
        self._routes: dict[tuple[str, bool], Route] = {}

    @cached_property
    def _fused(self) -> Adapter | str:
        """The model with fused attention, or why there is none."""
        if self.user_hooks.attached:  # even one that has only looked so far must not be passed by
            return _HAS_HOOKS
        try:
            return fuse(self.adapter)
        except Exception as error:  # an architecture may be built in a way that we cannot follow
            return _as_reason(error)

    def _route_for(self, kind: type[Route], is_fused: bool) -> Route:
        if (kind.name, is_fused) not in self._routes:
            budget = (
                0 if self.user_hooks.active else self._budget
            )  # under the user's hooks, one row at a time
            route = kind(self._adapter_for(is_fused), budget, self.meter)
            if isinstance(route, PrefixRows) and kind is not WholeRows and not self._why_unfused(PrefixRows):
                route.for_prefix = self._adapter_for(is_fused=True)
            self._routes[kind.name, is_fused] = route
        return self._routes[kind.name, is_fused]

    def _adapter_for(self, is_fused: bool) -> Adapter:
        adapter = self._fused if is_fused else self.adapter
        assert isinstance(adapter, Adapter)
        return adapter

    def run(self, passes: Sequence[Pass], readout: Readout, *, without: str = "") -> list[Tensor]:
        """The readout of each pass. `without` names a route to leave out."""
        if not isinstance(readout, Gradient):
            return self._run(passes, readout, without)
        with allowing_gradients(self.adapter):
            return self._run([with_ordinary_tensors(pass_) for pass_ in passes], readout, without)

    def _run(self, passes: Sequence[Pass], readout: Readout, without: str) -> list[Tensor]:
        self._check_edits(passes)
        # Donors are read in another batch, whose rounding would show as an effect.
        passes = [replace(pass_, edit=None) if _is_own_donor(pass_) else pass_ for pass_ in passes]
        # The passes over one sequence stay together, on one route.
        indices = alike(pass_.sequence for pass_ in passes)
        groups = [[passes[index] for index in members] for members in indices]

        def work(route: Route, chunk: list[int]) -> list[list[Tensor]]:
            chunk_passes = [pass_ for index in chunk for pass_ in groups[index]]
            # A donor's pass costs about as much as one of those that it serves.
            donors = set(filter(None, map(_donor, chunk_passes)))
            donor_share = len(donors) / (len(donors) + len(chunk_passes))
            with self.meter.part(0, donor_share):
                chunk_passes = self._with_donors(chunk_passes)
            with self.meter.part(donor_share, 1):
                readings = iter(route.run(chunk_passes, readout))
            return [list(islice(readings, len(groups[index]))) for index in chunk]

        rows = [self._row_in_tree(group[0]) for group in groups]
        choices = [self._choose(len(group[0].needed), group, readout, without) for group in groups]
        by_group = self._route(choices, rows, work)
        by_pass = dict(zip(chain(*indices), chain(*by_group), strict=True))
        return [by_pass[index] for index in range(len(passes))]

    def _row_in_tree(self, pass_: Pass) -> Ids:
        """What the tree must hold for a pass. Tokens that were added to a row only to be hidden take no room."""
        if hidden := set(pass_.hidden or ()):
            visible = [token for position, token in enumerate(pass_.needed) if position not in hidden]
            if any(isinstance(route, Tree) and route.holds(visible) for route in self._routes.values()):
                return visible
        return pass_.needed

    def means(
        self, passes: Sequence[Pass], site: Site, *, without: str = ""
    ) -> Float[Tensor, "layer pass d_model"]:
        """The mean activation over the positions that each pass reads. One that opens another is read with it."""
        known = {}
        if self.ahead and self.ahead.site == site and not without:
            clean = {index: pass_ for index, pass_ in enumerate(passes) if pass_.edit is None}
            known = {index: self.ahead.means.get(pass_) for index, pass_ in clean.items()}
        means = {index: mean for index, mean in known.items() if mean is not None}
        waiting = [index for index in range(len(passes)) if index not in means]
        left = [passes[index] for index in waiting]
        if self.user_hooks.active:  # they may count from a sequence's end
            merged = [Merged(pass_, [index]) for index, pass_ in enumerate(left)]
        else:
            merged = merge_prefixes(left)
        n_done = 0
        for portion in in_portions(merged):
            with self.meter.part(n_done / len(merged), (n_done + len(portion)) / len(merged)):
                readings = self.run([item.pass_ for item in portion], Activations(site), without=without)
            n_done += len(portion)
            for item, reading in zip(portion, readings, strict=True):
                indices = [waiting[member] for member in item.members]
                means.update(zip(indices, item.means(left, reading), strict=True))
        return torch.cat([means[index] for index in range(len(passes))], dim=1)

    def generate(self, requests: Sequence[Request], rule: StopRule) -> list[Response]:
        passes = [request.first_pass for request in requests]
        self._check_edits(passes)

        def work(route: Route, chunk: list[int]) -> list[Response]:
            with self.meter.part(0, 0):
                ready = self._with_donors([passes[index] for index in chunk])
            with_values = [
                replace(requests[index], edit=pass_.edit) for index, pass_ in zip(chunk, ready, strict=True)
            ]
            return route.generate(with_values, rule)

        choices = [self._choose(len(pass_.tokens) + rule.max_new_tokens, [pass_]) for pass_ in passes]
        prompts = [request.prompt for request in requests]
        return self._route(choices, prompts, work, extra=usual_length(rule.max_new_tokens))

    def score(self, prompts: Sequence[Ids], responses: Sequence[Ids]) -> list[Response]:
        """The log-probability and entropy at each token of given responses, none of which is empty."""

        def work(route: Route, chunk: list[int]) -> list[Response]:
            chosen = [prompts[index] for index in chunk], [responses[index] for index in chunk]
            if isinstance(route, Tree) and self.ahead and not self._why_not_ahead(route, self.ahead):
                return route.score(*chosen, self.ahead)
            return route.score(*chosen)

        rows = [[*prompt, *response[:-1]] for prompt, response in zip(prompts, responses, strict=True)]
        choices = [self._choose(len(row) + 1) for row in rows]
        return self._route(choices, rows, work)

    def _why_not_ahead(self, tree: Tree, ahead: ReadAhead) -> str | None:
        """The tree was chosen for its logits, and may not have the site's hook."""
        return self._why_unfused(Tree, (), Activations(ahead.site)) if tree.adapter.is_fused else None

    def _check_edits(self, passes: Sequence[Pass]) -> None:
        for pass_ in passes:
            if isinstance(pass_.edit, Block):
                self.checker.knockout(pass_.edit.mode)
            elif isinstance(pass_.edit, Overwrite):
                self.checker.patching(pass_.edit.site)
        for site in sorted(sites_steered(passes)):
            self.checker.patching(site)

    def _choose(
        self, length: int, passes: Sequence[Pass] = (), readout: Readout | None = None, without: str = ""
    ) -> RouteChoice:
        """The fastest route that takes these passes and works on this model. Whole rows always do."""
        declined: list[tuple[str, str]] = []
        for kind in _FASTEST_FIRST:
            if kind.name in (without, WholeRows.name):
                continue
            reason = kind.declines(self.adapter, length, passes, readout)
            if reason is None:
                why_unfused = self._why_unfused(kind, passes, readout)
                if why_unfused is None:
                    return kind.name, tuple(declined)
                reason = self._first_failure([_Trial(kind), *_edit_trials(kind, False, passes)])
                if reason is None:
                    return kind.name, (*declined, (FUSED, why_unfused))
            if reason:  # an empty one is not worth recording
                declined.append((kind.name, reason))
        return WholeRows.name, tuple(declined)

    def _why_unfused(
        self, kind: type[Route], passes: Sequence[Pass] = (), readout: Readout | None = None
    ) -> str | None:
        if reason := needs_own_attention(passes, readout):
            return reason
        if isinstance(self._fused, str):
            return self._fused
        # Where hooks act is the same on every route, so one route is enough to check a site.
        sites = sorted(sites_used(passes, readout) - {_USUAL_SITE})
        trials = [_Trial(kind, True), *(_Trial(PrefixRows, True, site) for site in sites)]
        return self._first_failure([*trials, *_edit_trials(kind, True, passes)])

    def _first_failure(self, trials: Sequence[_Trial]) -> str | None:
        return next(filter(None, map(self._failure, trials)), None)

    def _route(
        self,
        choices: list[RouteChoice],
        rows: Sequence[Ids],
        work: Callable[[Route, list[int]], list[Result]],
        extra: int = 0,
    ) -> list[Result]:
        """Do the work route by route, in chunks. When memory runs out, halve the chunks and batches for good."""
        results: dict[int, Result] = {}
        kinds = {kind.name: kind for kind in _FASTEST_FIRST}
        ways = [(name, name != WholeRows.name and FUSED not in dict(declined)) for name, declined in choices]
        for waiting in alike(ways):
            name, is_fused = ways[waiting[0]]
            while waiting:
                most_rows = self.sizes.rows if name == Tree.name else SHORT_ROWS
                chunk = waiting[: max(most_rows >> self._halvings, 1)]
                if name == Tree.name:
                    admitted = self._admit([rows[index] for index in chunk], extra, is_fused)
                    chunk = chunk[:admitted]
                done = len(results) / len(choices)
                try:
                    with self.user_hooks.guarded(), self.meter.part(done, done + len(chunk) / len(choices)):
                        by_row = work(self._route_for(kinds[name], is_fused), chunk)
                    results.update(zip(chunk, by_row, strict=True))
                    del waiting[: len(chunk)]
                    continue
                except (RuntimeError, MemoryError) as error:
                    if not is_out_of_memory(error):
                        raise
                    if self.adapter.is_tensor_parallel:  # the other ranks are mid-pass
                        raise ModelError(
                            f"A pass does not fit in memory. Set {option_name('batch_tokens')} below "
                            f"{self._budget:,}, or raise {option_name('tensor_parallel')}."
                        ) from error
                    if len(chunk) == 1 and self._budget <= 16:
                        raise ModelError(
                            'One example does not fit in memory. Try dtype="bfloat16", '
                            'device_map="auto" or shorter prompts.'
                        ) from error
                self._use_less_memory()  # outside the handler, so that the failed pass's tensors are free
        self.choices.update(choices)
        return [results[index] for index in range(len(choices))]

    def _use_less_memory(self) -> None:
        self._halvings += 1
        self._budget = max(self._budget // 2, 1)
        self.release()
        gc.collect()
        torch.cuda.empty_cache()

    def _admit(self, rows: Sequence[Ids], extra: int, is_fused: bool) -> int:
        """How many of the rows the tree has room for, if they grow by `extra` tokens. A full tree starts afresh."""
        # Half as much again as the capacity, since shards are sized before their tokens are known. It shrinks
        # with the chunks when memory runs out.
        limit = (3 * self.sizes.capacity // 2) >> self._halvings
        tree: Any = self._route_for(Tree, is_fused)
        if count := tree.admit(rows, extra, limit):
            return count
        self.release()
        return self._admit(rows, extra, is_fused)

    def _with_donors(self, passes: list[Any]) -> list[Pass]:
        """The passes, with each donor's pass replaced by the activations that it reads."""
        edits_by_site: dict[HookSite, dict[int, Any]] = defaultdict(dict)
        for index, pass_ in enumerate(passes):
            if _donor(pass_):
                edits_by_site[pass_.edit.site][index] = pass_.edit
        for site, edits in edits_by_site.items():
            donors = list(dict.fromkeys(edit.values for edit in edits.values()))
            layers = sorted({layer for edit in edits.values() for layer in edit.layers})
            values_of = {}
            for donor, activations in zip(
                donors, self.run(donors, Activations(site, layers=layers)), strict=True
            ):
                values_of[donor] = dict(zip(layers, activations, strict=True))
            for index, edit in edits.items():
                passes[index] = replace(passes[index], edit=replace(edit, values=values_of[edit.values]))
        return passes

    def _failure(self, trial: _Trial) -> str | None:
        if self.user_hooks.active:
            return _HAS_HOOKS
        if trial not in self._failures:
            self._failures[trial] = self._try_out(trial)
        return self._failures[trial]

    def _try_out(self, trial: _Trial) -> str | None:
        """How a route's result differs from that of whole rows with the model's own attention, if it does."""
        is_sweep = trial.kind is LayerSweep
        passes, readout = self._trial_passes(trial)
        expected = (is_sweep, trial.site, trial.edit)
        if expected not in self._expected:
            whole_rows = WholeRows(self.adapter, 64, Meter())
            self._expected[expected] = torch.stack(whole_rows.run(passes, readout))
        try:
            route = trial.kind(self._adapter_for(trial.is_fused), 64, Meter())
            actual = torch.stack(route.run(passes, readout))
        except Exception as error:  # an architecture may reject a shortcut's inputs in any way
            return _as_reason(error)
        is_close = self.checker.close(actual, self._expected[expected])
        return None if is_close else "it gives other results"

    def _trial_passes(self, trial: _Trial) -> tuple[list[Pass], Readout]:
        """A few short passes of the sort that the route is for."""
        rows = self.checker.rows
        site: Any = trial.site
        if trial.edit:
            return [Pass(rows[0]), Pass(rows[0], self._trial_edit(trial))], Activations(_USUAL_SITE)
        if trial.kind is LayerSweep:
            edits = [Block(BLOCKED, "mask", layers=(layer,)) for layer in (0, self.adapter.n_layers - 1)]
            # Each row is doubled, so that a token follows the position that is read.
            passes = [
                Pass(row * 2, edit, read=(len(row) - 1,)) for row in rows[:2] for edit in (None, *edits)
            ]
            return passes, LogProbability()
        if site == EMBEDDING:
            return [Pass(rows[0], noise=Noise(BLOCKED, size=1, seed=0))], Activations(_USUAL_SITE)
        if site != _USUAL_SITE:
            return [Pass(rows[0])], Activations(site)
        clean = [Pass(row) for row in rows]
        knocked_out = [Pass(row, Block(BLOCKED, "mask")) for row in rows[:2]]
        return clean + knocked_out, Activations(site)

    def _trial_edit(self, trial: _Trial) -> Edit:
        if trial.edit is Block:
            return Block(BLOCKED, "mask", layers=(0,))
        # As large as the stream itself, so that a lost push shows.
        [stream] = WholeRows(self.adapter, 64, Meter()).run(
            [Pass(self.checker.rows[0])], Activations(_USUAL_SITE)
        )
        site: Any = trial.site
        return Push(Steering(site, "add", {0: stream[0, 0].float().flip(0)}), BLOCKED[-1])


def _edit_trials(kind: type[Route], is_fused: bool, passes: Sequence[Pass]) -> list[_Trial]:
    """The tree makes these edits in a way of its own."""
    trials = [_Trial(kind, is_fused, site, Push) for site in sorted(sites_steered(passes))]
    if kind is Tree and any(map(is_masked_in_part, passes)):
        trials.append(_Trial(kind, is_fused, edit=Block))
    return trials


def _as_reason(error: Exception) -> str:
    """Why a shortcut is not taken. A lack of memory says nothing about the shortcut."""
    if is_out_of_memory(error):
        raise error
    if isinstance(error, CannotFuse):
        return str(error)
    return f"it fails on this model ({type(error).__name__}: {error})"


def _donor(pass_: Pass) -> Pass | None:
    """The pass whose activations this one patches in, if any."""
    if isinstance(pass_.edit, Overwrite) and isinstance(pass_.edit.values, Pass):
        return pass_.edit.values
    return None


def _is_own_donor(pass_: Any) -> bool:
    """Whether the pass overwrites activations with themselves."""
    donor = _donor(pass_)
    if donor is None or donor.edit or donor.noise != pass_.noise or donor.read != pass_.edit.positions:
        return False
    return donor.needed == pass_.tokens[: len(donor.needed)]
