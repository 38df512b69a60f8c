"""BOS, dates and reasoning in prompts: settled when a run starts, recorded, and used again."""

import json
from datetime import datetime

import pytest
import tiny
from tokenizers import processors

import anchorlens as al
from anchorlens.text.prompts import Prompter, choose_prompt_format

DATED = "{{ bos_token }}Today is {{ strftime_now('%d %b %Y') }}.\n" + tiny.CHAT
NO_SWITCH = tiny.CHAT.split("{% if not")[0]
ALWAYS_THINKS = NO_SWITCH + "{{ '<think>\\n' }}"
pytestmark = pytest.mark.usefixtures("quick_pictures")


def run(model, count=40, **options):
    return al.run(
        model,
        {"Tiny": tiny.answered(count)},
        **{"prompt": "chat", "sources": False, "progress": False} | options,
    )


def prompt_of(study, model):
    example = study.examples.iloc[0]
    return model.tokenizer.decode(example["token_ids"][: example["prompt_length"]])


def as_released(folder):
    """Take out of run.json what the first release did not record."""
    record = json.loads((folder / "run.json").read_text())
    del record["model"]["framing"]
    record.pop("files", None)
    (folder / "run.json").write_text(json.dumps(record))
    (folder / "run.backup.json").unlink(missing_ok=True)


@pytest.fixture
def set_day(monkeypatch):
    def set_to(day):
        clock = type("Clock", (datetime,), {"now": classmethod(lambda _: datetime(2025, 3, day))})
        for module in ("anchorlens.pipeline.starting", "transformers.utils.chat_template_utils"):
            monkeypatch.setattr(f"{module}.datetime", clock)

    return set_to


@pytest.mark.tl3
@pytest.mark.parametrize("has_own", [False, True])
def test_a_tokenizers_own_bos_is_kept_on_an_architecture_with_none(tmp_path, has_own):
    words = tiny.tokenizer()
    if has_own:
        words.backend_tokenizer.post_processor = processors.TemplateProcessing(
            "<s> $A", special_tokens=[("<s>", 0)]
        )
    model = tiny.load(tiny.save(tmp_path, "qwen3", words=words))
    assert not model.cfg.default_prepend_bos
    study = run(model, count=1, prompt="short")
    assert prompt_of(study, model).startswith("<s>") == has_own
    assert study.record["model"]["framing"]["bos"] == (0 if has_own else None)
    assert (al.trace(model, "The capital of Peru is", answer="Lima").token_ids[0] == 0) == has_own


@pytest.mark.full
def test_the_runs_date_is_used_on_later_days(folder_of, tmp_path, set_day):
    model = tiny.load(folder_of(chat_template=DATED))
    set_day(1)
    first = run(model, out=tmp_path / "a", grader=tiny.coin)
    assert "01 Mar 2025" in prompt_of(first, model)
    set_day(2)
    assert run(model, out=tmp_path / "a", grader=tiny.coin).effects.equals(first.effects)
    assert "01 Mar 2025" in prompt_of(run(model, reuse=tmp_path / "a", penalty=1), model)
    assert "02 Mar 2025" in prompt_of(run(model, count=1), model)
    example = first.examples.iloc[0]
    table = (
        al.load(tmp_path / "a", model=model)
        .trace(example["id"])
        .patch(example["question"], progress=False)
        .table
    )
    assert table["after"].tolist() == pytest.approx(table["before"].tolist(), rel=1e-4)

    as_released(tmp_path / "a")
    older = run(model, out=tmp_path / "a", grader=tiny.coin)
    with pytest.raises(al.AnchorlensError, match="today's date"):
        older.trace(example["id"]).patch(example["question"])


def test_a_changed_chat_template_is_refused(folder_of, tmp_path):
    model = tiny.load(folder_of())
    study = run(model, out=tmp_path)
    detector = study.detector("probe")
    model.tokenizer.chat_template = "Be brief. " + tiny.CHAT
    for attempt in (lambda: run(model, out=tmp_path), study.idk, lambda: detector.score(tiny.answered(2))):
        with pytest.raises(al.AnchorlensError, match=r"chat template or .*tokenizer has changed"):
            attempt()
    as_released(tmp_path)
    with pytest.raises(al.AnchorlensError, match=r"chat template or .*tokenizer has changed"):
        run(model, out=tmp_path)


def test_a_template_that_always_opens_its_reasoning_has_it_closed(folder_of):
    model = tiny.load(folder_of(chat_template=ALWAYS_THINKS))
    study = run(model, count=60)
    assert prompt_of(study, model).endswith("<think>\n\n</think>\n\n")
    assert study.overview.loc[0, "used"] > 50
    assert prompt_of(run(model, count=1, thinking=True), model).endswith("<think>\n")


def chat_prompt(template, **options):
    tokenizer = tiny.tokenizer(template)
    settings = al.Settings(**{"prompt": "chat"} | options)
    return (
        Prompter(tokenizer, settings, choose_prompt_format(tokenizer, settings, 0)).build("Why?").tokens.text
    )


@pytest.mark.parametrize("switch", ["enable_thinking", "thinking"])
@pytest.mark.parametrize("default", ["true", "false"])
def test_either_name_of_the_switch_turns_thinking_on_and_off(switch, default):
    template = NO_SWITCH + f"{{{{ 'Ponder.' if {switch} | default({default}) else 'Answer.' }}}}"
    assert chat_prompt(template, thinking=True).endswith("Ponder.")
    assert chat_prompt(template).endswith("Answer.")


@pytest.mark.parametrize(
    ("template", "options", "message"),
    [
        (NO_SWITCH, {"thinking": True}, "thinking=True changes nothing"),
        (
            NO_SWITCH + "{% if ponder %}<think>{% endif %}",
            {"thinking": True},
            "thinking=True changes nothing",
        ),
        (
            NO_SWITCH + "{% if enable_thinking %}{% endif %}",
            {"thinking": True},
            "thinking=True changes nothing",
        ),
        ("{{ messages[-1].content }}", {"system": "Be exact."}, "drops the system message"),
        (NO_SWITCH, {"prompt": "{context} {question} {context}", "block": "context"}, "twice"),
    ],
)
def test_an_option_that_the_template_ignores_is_refused(template, options, message):
    with pytest.raises(al.AnchorlensError, match=message):
        chat_prompt(template, **options)


def test_options_that_ask_for_what_is_so_anyway_are_accepted():
    template = (
        "{{ bos_token }}{{ messages[0].content if messages[1] else 'Be kind.' }} {{ messages[-1].content }}"
    )
    assert chat_prompt(template, system="Be kind.", add_bos=True) == chat_prompt(template)


def test_a_stored_run_whose_switch_was_ignored_keeps_its_prompts(folder_of, tmp_path, monkeypatch):
    model = tiny.load(folder_of(chat_template=NO_SWITCH + "{% if thinking %}<think>{% endif %}"))
    with monkeypatch.context() as release:
        release.setattr("anchorlens.text.prompts._SWITCHES", ("enable_thinking",))
        release.setattr("anchorlens.text.prompts._check_chat_options", lambda prompter: None)
        first = run(model, count=1, thinking=True, out=tmp_path)
    assert run(model, count=1, thinking=True, out=tmp_path).examples.equals(first.examples)
    prompter = al.load(tmp_path, model=model)._state.runner.prompter()
    assert prompter.build(first.examples["question"][0]).tokens.text == prompt_of(first, model)
    assert prompt_of(run(model, count=1, thinking=True), model) == prompt_of(first, model) + "<think>"


def test_a_model_that_reasons_unasked_is_warned_of(model_of):
    rows = [row | {"response": "<think>\nOkay, so"} for row in tiny.answered(3)]
    assert any("3 responses end inside" in text for text in al.run(model_of(), rows, progress=False).warnings)


@pytest.mark.parametrize(
    ("marker", "thinking"), [("<|channel|>", False), ("<|channel|>", True), ("[THINK]", True)]
)
def test_reasoning_that_cannot_be_read_is_refused_before_the_run(folder_of, tmp_path, marker, thinking):
    model = tiny.load(folder_of())
    model.tokenizer.chat_template = f"{{% if false %}}{marker}{{% endif %}}" + tiny.CHAT
    with pytest.raises(al.AnchorlensError, match="only <think> can be read"):
        run(model, thinking=thinking, out=tmp_path / "run")
    assert not (tmp_path / "run").exists()
