from matplotlib import font_manager

from anchorlens.visual.lettering import literal, plain


def test_any_installed_font_is_searched_for_a_letter():
    letter = "ℊ"  # Matplotlib's STIX fonts have it, and DejaVu Sans has not
    assert plain(letter) == letter
    fonts = [
        font_manager.findfont(font_manager.FontProperties(family=[name])) for name in literal()["fontfamily"]
    ]
    assert any(font_manager.get_font(path).get_char_index(ord(letter)) for path in fonts)
