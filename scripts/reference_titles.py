"""A MkDocs hook: the reference's headings read as users search for them, `Study.patch` or `hooks.knockout`."""

import re


def on_page_content(html, **_):
    return re.sub(r'(class="doc doc-object-name[^"]*">)anchorlens\.', r"\1", html)
