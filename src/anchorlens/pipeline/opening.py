"""The start of a run: load the model, and settle the record. A folder that holds another run is refused."""

from dataclasses import asdict
from datetime import datetime

from anchorlens.core.results import Record
from anchorlens.data import QuestionSet
from anchorlens.models.identity import identify
from anchorlens.models.user_hooks import editing_hooks
from anchorlens.pipeline import record as records
from anchorlens.pipeline.labelling import Labeller
from anchorlens.pipeline.ranks import Ranks
from anchorlens.pipeline.reader import recorded_reader
from anchorlens.pipeline.runner import Runner, recorded_shard_sizes
from anchorlens.store.cache import Cache
from anchorlens.store.folder import RunFolder
from anchorlens.text.prompts import choose_prompt_format


def open_run(
    runner: Runner,
    labeller: Labeller,
    sets: dict[str, QuestionSet],
    folder: RunFolder | None,
    old: Record | None,
    reuse: RunFolder | None,
    ranks: Ranks,
) -> Record:
    """The record to carry on with. `old` is that of the run which has work in the folder."""
    record, reused = records.new_record(labeller), reuse.read_record() if reuse else None
    if folder and old:
        records.check_same_settings(folder, old, record, sets)
    runner.shard_sizes |= recorded_shard_sizes(old)
    if reused:  # the oldest caches lend only whole shards
        same = [
            name
            for name, asked in sets.items()
            if reused["datasets"].get(name, {}).get("hash") == records.data_hash(asked)
        ]
        runner.shard_sizes = {name: recorded_shard_sizes(reused)[name] for name in same} | runner.shard_sizes
    assert labeller.reading is not None
    finished = old["datasets"] if old else {}
    labeller.reading.settle(row for name in sets if name not in finished for row in sets[name].questions)
    record["reader"] = labeller.reading.choice
    earlier = (old or reused or record)["model"]
    runner.model.follow(earlier)
    text = " ".join(row.question for asked in sets.values() for row in asked.questions[:8])[:400]
    with runner.progress.timed("loading and checking the model"):
        adapter, user_hooks = runner.engine.adapter, runner.engine.user_hooks
        record["model"] = identify(user_hooks, earlier.get("hooks_text", "") if earlier else text)
        record["model"]["loading"] = runner.model.asked
        if not old:
            now = ranks.gather(datetime.now().isoformat(timespec="seconds"))[0]
            date = earlier.get("framing", {}).get("date") or now  # the reused answers were given on that day
            record["model"]["framing"] = asdict(
                choose_prompt_format(adapter.tokenizer, runner.settings, adapter.bos, date)
            )
    ranks.check_agree(records.what_ranks_share(record, sets))
    for place, other in ((folder, old), (reuse, reused)):
        if place and other:
            records.check_same_model(place, other, record)
    # Older folders lack some facts about the model, such as the length of its context.
    runner.model.record = record["model"] | old["model"] if old else record["model"]
    runner.prompter()  # refuses a chat template that has changed
    if user_hooks.active:
        runner.progress.say(
            "The model has hooks of its own: examples run one at a time, with no cache on disk."
        )
        runner.cache = Cache(None, runner.progress)
    if old:
        user_hooks.allowed = editing_hooks(old["model"])
        if recorded_reader(old) == record["reader"]:
            return old
        old["reader"] = record["reader"]  # a new set is the first to need one
    if folder and ranks.index == 0:
        folder.write_record(old or record)
    return old or record
