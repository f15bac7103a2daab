"""Sphinx's settings. The pages are plain Markdown, and the README's table gives their order."""

import re

project = "acatool"
extensions = ["myst_parser"]
root_doc = "README"
include_patterns = ["*.md", "docs/*/*.md"]
myst_heading_anchors = 3
html_theme = "furo"
html_title = "acatool"
html_show_copyright = False


def add_contents(_app, name, source):
    """Give the README a hidden table of contents for each row of its table of pages."""
    if name != root_doc:
        return
    for caption, links in re.findall(r"^\| \*\*(.+?)\*\* \|(.*)", source[0], re.MULTILINE):
        pages = "\n".join(re.findall(r"\]\((.+?)\.md\)", links))
        source[0] += f"\n```{{toctree}}\n:hidden:\n:caption: {caption}\n{pages}\n```\n"


def setup(app):
    app.connect("source-read", add_contents)
