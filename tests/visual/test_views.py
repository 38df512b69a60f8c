import socket

import numpy as np
import pytest
from visual.synthetic import HOSTILE, make_attention

from anchorlens.core.errors import AnchorlensError, FolderError
from anchorlens.visual.attention import attention_view
from anchorlens.visual.tokens import token_view

SAMPLE = make_attention()
# For each heatmap, whether the cells are white a little inside each of their four corners.
WHITE_CELLS = """(charts, size) => charts.map((chart) => {
    const canvas = chart.querySelector("canvas");
    const [frame, box] = [chart, canvas].map((element) => element.getBoundingClientRect());
    const steps = [...Array(size).keys()].flatMap((cell) => [cell + 0.15, cell + 0.85]);
    return steps.map((row) => steps.map((column) => {
        const x = (frame.left - box.left + (column * frame.width) / size) * (canvas.width / box.width);
        const y = (frame.top - box.top + (row * frame.height) / size) * (canvas.height / box.height);
        return canvas.getContext("2d").getImageData(x, y, 1, 1).data[0] > 253;
    }));
})"""


def view_of(sample, **changes):
    names = ["tokens", "clean", "knocked_out", "question_positions", "answer_positions", "layer", "heads"]
    return attention_view(**({name: getattr(sample, name) for name in names} | changes))


@pytest.mark.full
def test_tokens_are_shown_as_typed_with_positions_and_spans(tmp_path, open_page):
    view = token_view([" a\n", *HOSTILE], {"question": [1, 2], "context": [], "answer": np.array([4])})
    page = open_page(view.save(tmp_path / "new" / "tokens.html"))
    assert page.locator(".al-token bdi").all_inner_texts() == ["␣a↵", *HOSTILE]
    assert page.locator(".al-token.al-question small").all_inner_texts() == ["1", "2"]
    assert page.locator(".al-token.al-answer bdi").all_inner_texts() == ["a<b"]
    assert page.locator(".al-key").all_inner_texts() == ["question", "answer"]


@pytest.mark.full
def test_three_views_share_one_script_and_draw_offline(tmp_path, open_page, wait_until_drawn):
    path = (view_of(SAMPLE) + view_of(SAMPLE) + view_of(SAMPLE)).save(tmp_path / "views.html")
    assert path.read_text(encoding="utf-8").count("window.anchorlensCircuitsVis = ") == 1
    page = open_page(path)
    wait_until_drawn(page, 3)
    assert page.locator(".al-queries").last.locator("bdi").all_inner_texts()[2:-2] == HOSTILE


@pytest.mark.full
def test_blocked_cells_line_up_with_their_labels_for_each_head(tmp_path, open_page, wait_until_drawn):
    knocked_out = np.array(SAMPLE.knocked_out)
    knocked_out[1, 9, 4] = 0
    page = open_page(view_of(SAMPLE, knocked_out=knocked_out).save(tmp_path / "view.html"))
    wait_until_drawn(page, 1)
    page.select_option(".al-head", label="3")
    wait_until_drawn(page, 1)
    size = len(SAMPLE.tokens)
    clean, after = np.array(page.eval_on_selector_all(".al-chart", WHITE_CELLS, size))
    assert not clean.any()
    np.testing.assert_array_equal(after, np.tril(knocked_out[1] == 0).repeat(2, 0).repeat(2, 1))

    row = page.locator(".al-queries > span").nth(9).bounding_box()
    column = page.locator(".al-keys > span").nth(4).bounding_box()
    page.mouse.move(column["x"] + column["width"] / 2, row["y"] + row["height"] / 2)
    cell, _, weights = page.inner_text(".al-readout").partition(": clean ")
    assert cell == "{{7*7}} (9) to <s> (4)"
    shown = [float(weight) for weight in weights.split(", knocked out ")]
    assert shown == [pytest.approx(SAMPLE.clean[1][9][4], rel=0.006), 0]


def test_showing_a_view_opens_no_socket(monkeypatch):
    def refuse(*args, **options):
        calls.append(args)
        raise OSError("no network in this test")

    calls = []
    monkeypatch.setattr(socket, "socket", refuse)
    monkeypatch.setattr(socket, "getaddrinfo", refuse)
    view = view_of(SAMPLE)
    assert view._repr_html_() == str(view)
    assert calls == []
    assert len(repr(view)) < 100


@pytest.mark.parametrize(
    ("changes", "message"),
    [
        ({"heads": [0]}, r"\[1, 12, 12\], not \[3, 12, 12\]"),
        ({"answer_positions": [12]}, "from 0 to 11"),
        ({"question_positions": [-1]}, "from 0 to 11"),
        ({"clean": np.full((3, 12, 12), np.nan)}, "not finite"),
    ],
)
def test_bad_attention_input_is_named(changes, message):
    with pytest.raises(AnchorlensError, match=message):
        view_of(SAMPLE, **changes)


def test_a_bad_span_name_or_path_is_named(tmp_path):
    with pytest.raises(AnchorlensError, match="'question', 'context', 'blocked', 'answer'"):
        token_view(["a"], {"subject": [0]})
    with pytest.raises(FolderError, match="Cannot write"):
        token_view(["a"], {}).save(tmp_path)


@pytest.mark.full
def test_the_shared_prompt_is_one_cell_and_blocked_cells_are_hatched(tmp_path, open_page, wait_until_drawn):
    view = view_of(SAMPLE, question_positions=[6, 7], shared=5, first=10, blocked_heads=[0, 3], model="m<b>")
    page = open_page(view.save(tmp_path / "view.html"))
    wait_until_drawn(page, 1)
    assert page.inner_text(".al-caption").startswith(
        "m<b>, layer 2. Knocked out: “&amp;$x^$”, in every layer"
    )
    assert page.locator(".al-head option:checked").inner_text() == "0"  # the first that is blocked
    page.select_option(".al-head", "mean")
    assert (
        page.locator(".al-chart .al-hatched").count() == 0
    )  # head 5 is part of the mean, and is not blocked
    page.select_option(".al-head", label="3")
    keys = page.locator(".al-keys").last.locator("> span:visible")
    assert (keys.count(), keys.first.inner_text().strip()) == (8, "⋯ 5 tokens")
    for hatched, at in zip(page.locator(".al-chart .al-hatched").all(), (2, 3), strict=True):
        assert hatched.bounding_box()["x"] == pytest.approx(keys.nth(at).bounding_box()["x"], abs=1)

    box = page.locator(".al-chart").first.bounding_box()
    page.mouse.move(box["x"] + 3, box["y"] + box["height"] - 3)
    cell, _, weights = page.inner_text(".al-readout").partition(": clean ")
    assert cell == "␣Ann (21) to the shared prompt"
    assert float(weights.split(",")[0]) == pytest.approx(sum(SAMPLE.clean[1][-1][:5]), rel=0.006)
    page.check(".al-unfold")
    assert keys.count() == 12
