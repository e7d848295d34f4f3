"""Sphinx's settings. The pages are Markdown, and docstrings give the API reference."""

project = html_title = "jaxq"
extensions = ["myst_parser", "sphinx.ext.autodoc", "sphinx.ext.napoleon"]
html_theme = "furo"
html_show_copyright = False
html_static_path = html_css_files = ["site.css"]

myst_heading_anchors = 3  # The anchors that GitHub gives headings.
default_role = "code"  # Single backticks in a docstring, as in Markdown.
smartquotes_action = "D"  # A dash follows each parameter, but "int4" keeps its straight quotes.

autodoc_member_order = "bysource"
autodoc_preserve_defaults = True
autodoc_typehints = "none"  # Spelled out, one `ArrayLike` takes two lines.
toc_object_entries_show_parents = "hide"  # Names with their class do not fit the sidebar.
napoleon_use_ivar = True
