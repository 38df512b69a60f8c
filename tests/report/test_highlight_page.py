"""The highlights in a real browser, with no network."""

import pytest

from anchorlens.visual.highlights import Shown, highlight_view, pieces

pytestmark = pytest.mark.full

TEXT = "<img src=x onerror=alert(1)> is right.\n  " + "W" * 200 + " is wrong."


def test_a_doubted_sentence_shows_without_colour_and_fits_a_phone(open_page, tmp_path):
    cut = TEXT.index("\n")
    sentences = pieces(TEXT, [(0, cut), (cut + 3, len(TEXT))], [0.9, 0.2])
    view = highlight_view(
        [Shown("Id 1:", "<b>Why?</b>", "A passage.", sentences, pieces(TEXT, [(cut + 3, cut + 9)]))]
    )
    page = open_page(view.save(tmp_path / "page.html"), viewport={"width": 380, "height": 700})
    shaded = page.locator(".al-scored .al-sentence")
    assert shaded.all_text_contents() == [TEXT[:cut], TEXT[cut + 3 :]]
    assert page.locator(".al-score").all_inner_texts() == ["0.90", "0.20"]
    styles = shaded.evaluate_all(
        "spans => spans.map(span => getComputedStyle(span))"
        ".map(style => [style.textDecorationLine, style.backgroundColor])"
    )
    assert [line for line, _ in styles] == ["none", "underline"] and styles[0][1] != styles[1][1]
    assert page.locator("img").count() == 0 and page.locator("mark").inner_text() == "WWWWWW"
    assert page.evaluate("document.documentElement.scrollWidth <= innerWidth")
