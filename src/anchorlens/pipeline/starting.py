"""The start of a run: load the model, settle the record and open the cache. Another run's folder is refused."""

from dataclasses import asdict
from datetime import datetime
from typing import Any

from anchorlens.core.errors import ModelError
from anchorlens.core.results import Record
from anchorlens.models.identity import difference, identify
from anchorlens.models.user_hooks import editing_hooks
from anchorlens.pipeline import record as records
from anchorlens.pipeline.given_probes import files_of
from anchorlens.pipeline.labelling import Labeller
from anchorlens.pipeline.ranks import Ranks
from anchorlens.pipeline.reader import recorded_reader
from anchorlens.pipeline.record import Sets
from anchorlens.pipeline.runner import Runner
from anchorlens.pipeline.shards import largest_shard_size, recorded_shard_sizes
from anchorlens.store.cache import FolderCache, open_cache
from anchorlens.store.folder import RunFolder
from anchorlens.text.prompts import choose_prompt_format


def start_run(
    runner: Runner,
    labeller: Labeller,
    sets: Sets,
    ranks: Ranks,
    folder: RunFolder | None = None,
    old: Record | None = None,
    reuse: RunFolder | None = None,
) -> Record:
    """The record to carry on with. `old` is that of the run which has work in the folder."""
    record = records.new_record(labeller)
    if runner.given_probes:
        record["given_probes"] = runner.given_probes.record()
    reused = reuse.read_record() if reuse else None
    if folder and old:
        records.check_same_settings(folder, old, record, sets)
    runner.shard_sizes = _reused_shard_sizes(reused, sets) | recorded_shard_sizes(old)

    assert labeller.reader is not None
    unfinished = [name for name in sets if not old or name not in old["datasets"]]
    labeller.reader.settle(question for name in unfinished for question in sets[name].questions)
    record["reader"] = labeller.reader.choice

    earlier_model = (old or reused or record)["model"]
    with runner.progress.timed("loading and checking the model"):
        record["model"] = _load_model(runner, sets, earlier_model)
        if not old:
            record["model"]["framing"] = _settle_prompts(runner, ranks, earlier_model)
    ranks.check_agree(records.what_ranks_share(record, sets))
    record["model"] = ranks.gather(record["model"])[0]  # its sketch is in every key, and rounds by device
    if folder and old:
        records.check_same_model(folder, old, record)
    if reuse and reused:
        records.check_same_model(reuse, reused, record)
    _check_given_probes(runner, record["model"])
    # Older folders lack some facts about the model, such as the length of its context.
    runner.model.record = record["model"] | old["model"] if old else record["model"]
    runner.prompter()  # refuses a chat template that has changed

    user_hooks = runner.engine.user_hooks
    is_saved = False
    if old:
        user_hooks.allowed = editing_hooks(old["model"])
        is_saved = recorded_reader(old) == record["reader"]
        if not is_saved:
            old["reader"] = record["reader"]  # a new set is the first to need one
        record = old
    # A folder that has begun with shards of fixed sizes goes on with them.
    if (not old or "shard_sizes" in old) and (chosen := _sizes_by_free_memory(runner, sets, ranks)):
        runner.shard_sizes |= chosen
        record["shard_sizes"] = dict(runner.shard_sizes)
        is_saved = False
    if folder and ranks.leads and (runner.given_probes or not is_saved):
        folder.write_record(record, files_of(runner.given_probes))

    if user_hooks.active:
        runner.progress.say(
            "The model has hooks of its own: examples run one at a time, with no cache on disk."
        )
        runner.cache = open_cache(None, record, runner.progress)
    else:
        reused_cache = FolderCache(reuse, reused, runner.progress) if reuse and reused else None
        runner.cache = open_cache(folder, record, runner.progress, reused_cache)
    return record


def _check_given_probes(runner: Runner, model: dict[str, Any]) -> None:
    """A study's probes are for its model, in any dtype. Directions only have to fit."""
    given = runner.given_probes
    if given is None:
        return
    if given.study is not None:
        fitted_on = given.study["model"]
        if runner.engine.user_hooks.active:  # hooks are compared on the study's own text
            model = identify(runner.engine.user_hooks, fitted_on.get("hooks_text", ""))
        if reason := difference(fitted_on, model, any_dtype=True):
            raise ModelError(
                f"The given probes are for {fitted_on['name']}, and this model is not that one: {reason}."
            )
    given.check_fits(model["n_layers"], model["d_model"])


def _sizes_by_free_memory(runner: Runner, sets: Sets, ranks: Ranks) -> dict[str, int]:
    """For the sets that have none yet. They are recorded, so that the run can carry on with other memory free."""
    sizes = runner.engine.sizes
    chosen = {
        name: largest_shard_size(question_set.questions, runner.settings, sizes, ranks.count)
        for name, question_set in sets.items()
        if sizes.follow_free_memory and name not in runner.shard_sizes
    }
    return ranks.gather(chosen)[0]


def _reused_shard_sizes(reused: Record | None, sets: Sets) -> dict[str, int]:
    """The first release's shards can be reused only whole, so the same rows are cut the same way."""
    if reused is None:
        return {}
    return {
        name: size
        for name, size in recorded_shard_sizes(reused).items()
        if name in sets and reused["datasets"].get(name, {}).get("hash") == records.data_hash(sets[name])
    }


def _load_model(runner: Runner, sets: Sets, earlier_model: dict[str, Any]) -> dict[str, Any]:
    """The model's entry in the record."""
    runner.model.follow(earlier_model)
    if earlier_model:
        sample_text = earlier_model.get("hooks_text", "")
    else:
        questions = [row.question for question_set in sets.values() for row in question_set.questions[:8]]
        sample_text = " ".join(questions)[:400]
    return identify(runner.engine.user_hooks, sample_text) | {"loading": runner.model.asked}


def _settle_prompts(runner: Runner, ranks: Ranks, earlier_model: dict[str, Any]) -> dict[str, Any]:
    now = ranks.gather(datetime.now().isoformat(timespec="seconds"))[0]
    date = earlier_model.get("framing", {}).get("date") or now  # the reused answers were given on that day
    adapter = runner.engine.adapter
    return asdict(choose_prompt_format(adapter.tokenizer, runner.settings, adapter.bos, date))
