"""Your own question and answer: as a trace, as a widget, and in JupyterLab."""

import asyncio
import os
import re
import socket
import subprocess
import sys
import time
from pathlib import Path

import nbformat
import numpy as np
import pytest
import tiny
import torch
from playwright.sync_api import expect

import anchorlens as al
from anchorlens.core.errors import AnchorlensError

NEW = {"question": "What is the capital of Narnia?", "answer": "Cair Paravel"}
# A tiny model works so briefly that polling can miss it.
WATCH_FOR_WORKING = """
void new MutationObserver(() => { window.showedWorking ||= document.body.innerText.includes("Working…") })
    .observe(document.body, {childList: true, subtree: true})
"""


@pytest.fixture(scope="module")
def study(model_of):
    return al.run(model_of(), {"Tiny": tiny.answered()}, progress=False, sources=False)


def by_hand(study, model, ids, edits=()):
    store = {}
    with torch.no_grad():
        model.run_with_hooks(torch.tensor([ids]), fwd_hooks=[*edits, *al.hooks.capture(store)])
    scores = []
    for layer, activations in store.items():
        probe = study.probe(layer)
        scores.append(float(torch.sigmoid(activations[0, -1].cpu() @ probe.direction + probe.bias)))
    return scores


def test_an_example_typed_again_gets_its_held_out_scores(study):
    row = study.examples.iloc[7]
    typed = study.trace(question=row["question"], answer=row["response"])
    columns = ["p_clean", "p_after"]
    np.testing.assert_allclose(typed.scores[columns], study.trace(row["id"]).scores[columns], atol=1e-4)
    assert "never saw" in typed.plot_scores().axes[0].get_title()


def test_it_keeps_its_choices_and_context(model_of):
    rows = [row | {"choices": [row["response"], "No"], "context": "So."} for row in tiny.answered()]
    study = al.run(model_of(), rows, prompt="raw", progress=False, sources=False)
    text = {"question": rows[0]["question"], "answer": rows[0]["response"]}
    assert study.trace(**text).token_ids == study.trace(rows[0]["id"]).token_ids
    shown = "".join(study.trace(**text, context="", choices=["a", "b"]).tokens)
    assert ("So." in shown, "(B) b" in shown) == (False, True)


def test_new_text_gets_the_mean_probe(study, model_of):
    trace = study.trace(**NEW)
    assert "".join(trace.tokens[at] for at in trace.question_positions) == " capital Narnia"
    np.testing.assert_allclose(
        trace.scores["p_clean"], by_hand(study, model_of(), trace.token_ids), atol=1e-4
    )
    knocked = by_hand(study, model_of(), trace.token_ids, al.hooks.knockout(trace.question_positions))
    np.testing.assert_allclose(trace.scores["p_after"], knocked, atol=1e-4)
    assert study.trace(question="Who?", answer="I don't know").answer == "I don't know"


@pytest.mark.parametrize(
    ("given", "message"),
    [
        ({}, "either"),
        ({"id": "x", **NEW}, "either"),
        ({"question": " "}, "some text"),
        (NEW | {"answer": ""}, "some text"),
        (NEW | {"subject": "Oz"}, "not in the question"),
    ],
)
def test_text_that_cannot_be_traced_says_why(study, given, message):
    with pytest.raises(AnchorlensError, match=message):
        study.trace(**given)


def test_the_widget_blocks_the_chosen_tokens_layers_and_heads(study, model_of):
    _, question, _, _, tokens, layers, heads, _, verdict, figure, attention = study.explore(**NEW).children
    trace = study.trace(**NEW)
    first = len(trace.token_ids) - len(tokens.children)
    tokens.children[0].value, layers.value = True, (1, 2)
    heads.children[-1].click()
    heads.children[3].value = True
    edits = al.hooks.knockout([first, *trace.question_positions], layers=[1, 2], heads=[2])
    expected = [trace.scores["p_clean"][2], by_hand(study, model_of(), trace.token_ids, edits)[2]]
    assert list(map(float, re.findall(r"P = ([\d.]+)", verdict.value))) == pytest.approx(expected, abs=0.0051)
    assert "in layers 1 to 2, in head 2" in attention.outputs[0]["data"]["text/html"]
    question.value = ""
    assert ("some text" in verdict.value, attention.outputs, figure.layout.display) == (True, (), "none")


def test_chosen_tokens_outlast_a_new_answer_and_a_new_question_says_that_they_are_gone(study):
    _, question, answer, _, tokens, _, _, _, verdict, _, _ = study.explore(**NEW).children

    def blocked():
        return [button.description for button in tokens.children[:-1] if button.value]

    for button in tokens.children[:-1]:
        if button.description in ("␣What", "␣capital"):
            button.value = not button.value
    chosen = blocked()
    assert "␣What" in chosen and "␣capital" not in chosen
    answer.value = "Rome"
    assert blocked() == chosen and "Your choice" not in verdict.value
    question.value = "What is the capital of Oz?"
    assert "␣capital" in blocked() and "Your choice of tokens does not fit" in verdict.value


def test_the_view_moves_to_the_blocked_layers_and_head(study):
    _, _, _, _, _, layers, heads, layer, _, _, attention = study.explore(**NEW).children
    layers.value = (0, 1)
    heads.children[-1].click()
    heads.children[3].value = True
    view = attention.outputs[0]["data"]["text/html"]
    assert layer.value == 1 and "Layer 1, head" in view
    assert '<option value="2" selected>' in view


@pytest.mark.parametrize(
    ("pressed", "sent_by_head_2", "blocked"),
    [
        ("None", [True], "2"),
        ("None", [False], "2"),  # clicked while the browser still showed it on
        ("All", [False], "013"),
        ("All", [True], "013"),  # clicked while the browser still showed it off
        ("None", [True, True], "2"),  # the browser sends a second and a third click as one message
    ],
)
def test_a_head_clicked_after_all_or_none_is_the_exception(study, pressed, sent_by_head_2, blocked):
    _, *heads, all_button, none_button = study.explore(**NEW).children[6].children
    heads[2].set_state({"value": pressed == "None"})
    {"All": all_button, "None": none_button}[pressed].click()
    for value in sent_by_head_2:
        heads[2].set_state({"value": value})
    assert "".join(head.description for head in heads if head.value) == blocked


def test_in_a_kernel_many_clicks_show_as_work_and_run_once(study):
    _, _, _, _, tokens, _, _, _, verdict, figure, _ = study.explore(**NEW).children
    pictures = []
    figure.observe(pictures.append, "value")

    async def click():
        for button in tokens.children[:3]:
            button.value = True
        assert "Working" in verdict.value
        await asyncio.sleep(0.3)

    asyncio.run(click())
    assert len(pictures) == 1 and "the probe calls" in verdict.value


@pytest.fixture
def lab(tmp_path):
    """The address of a JupyterLab of our own, on this machine, with none of the user's settings."""
    with socket.socket() as free:
        free.bind(("127.0.0.1", 0))
        port = free.getsockname()[1]
    places = ("JUPYTER_CONFIG_DIR", "JUPYTER_DATA_DIR", "JUPYTER_RUNTIME_DIR", "IPYTHONDIR")
    options = [
        "--no-browser",
        "--allow-root",
        "--ip=127.0.0.1",
        f"--port={port}",
        "--IdentityProvider.token=test",
    ]
    options += ["--LabApp.news_url=None", "--LabApp.check_for_updates_class=jupyterlab.NeverCheckForUpdate"]
    options += ["--LabApp.extension_manager=readonly", "--expose-app-in-browser"]
    environment = os.environ | dict.fromkeys(places, str(tmp_path / "jupyter"))
    with subprocess.Popen(
        [sys.executable, "-m", "jupyterlab", *options], cwd=tmp_path, env=environment
    ) as server:
        try:
            for _ in range(600):
                with socket.socket() as probe:
                    if not probe.connect_ex(("127.0.0.1", port)):
                        break
                time.sleep(0.1)
            yield f"http://127.0.0.1:{port}/lab/tree/ask.ipynb?token=test"
        finally:
            server.terminate()


@pytest.mark.full
def test_the_widget_in_jupyterlab(study, folder_of, lab, browser, tmp_path, wait_until_drawn):
    code = f"import sys; sys.path.insert(0, {str(Path(tiny.__file__).parent)!r}); import tiny, anchorlens as al\n"
    code += f"al.run({str(folder_of('llama3'))!r}, tiny.answered(), progress=False, sources=False).explore()"
    notebook = nbformat.v4.new_notebook(cells=[nbformat.v4.new_code_cell(code)])
    notebook.metadata.kernelspec = {"name": "python3", "display_name": "Python 3"}
    nbformat.write(notebook, tmp_path / "ask.ipynb")
    page = browser.new_page(viewport={"width": 1400, "height": 1600})
    page.set_default_timeout(180_000)
    page.goto(lab)
    page.wait_for_function(
        "window.jupyterapp?.shell.currentWidget?.sessionContext?.session?.kernel?.status === 'idle'"
    )
    page.evaluate("void jupyterapp.commands.execute('notebook:run-all-cells')")
    for label, text in NEW.items():
        page.get_by_label(label.capitalize(), exact=True).fill(text)
        page.keyboard.press("Enter")
    clean, after = study.trace(**NEW).scores.loc[2, ["p_clean", "p_after"]]
    verdict = page.get_by_text("At layer 2 the probe calls")
    expect(verdict).to_contain_text(re.compile(rf"Cair Paravel.*{clean:.2f}.*{after:.2f}"), timeout=60_000)
    page.evaluate(WATCH_FOR_WORKING)
    page.get_by_role("button", name="␣What").click()
    page.wait_for_function("window.showedWorking")
    # Both clicks come before the kernel can answer, as they do while a large model runs.
    buttons = [page.get_by_role("button", name=name, exact=True).element_handle() for name in ("None", "2")]
    page.evaluate("buttons => buttons.forEach(button => button.click())", buttons)
    expect(page.locator(".al-caption")).to_contain_text(
        re.compile("“What … capital.*in head 2"), timeout=60_000
    )
    expect(page.locator(".al-head")).to_have_value("2")
    expect(page.locator(".al-pick.mod-active[title^='Block in head']")).to_have_text(["2"])
    wait_until_drawn(page, 1)
    page.close()


@pytest.mark.full
def test_a_saved_attention_view_works_in_a_browser(model_of, tmp_path, open_page, wait_until_drawn):
    trace = al.trace(model_of(), "Peru </script><!--<s>a<b&amp;$x^$ is", subject="Peru", answer="Lima")
    page = open_page(
        (trace.show_tokens() + trace.attention(layer=1) + trace.attention(head=2)).save(tmp_path / "a.html")
    )
    wait_until_drawn(page, 2)
    assert "<s>" in page.inner_text("body")
