"""A MkDocs hook. A lesson links to files of the repository, and in the manual those links lead to their pages."""

import re


def on_page_content(html, page, **_):
    if not page.file.src_uri.endswith(".ipynb"):
        return html
    html = re.sub(r'href="([\w-]+)\.ipynb"', r'href="\1.html"', html)
    return re.sub(r'href="\.\./docs/([\w-]+)\.md', r'href="../\1.html', html)
