"""Sphinx's settings. The pages are Markdown, and docstrings give the API reference."""

project = html_title = "jaxq"
extensions = ["myst_parser", "sphinx.ext.autodoc", "sphinx.ext.napoleon"]
html_theme = "furo"
html_show_copyright = False

myst_heading_anchors = 3  # The anchors that GitHub gives headings.
default_role = "code"  # Single backticks in a docstring, as in Markdown.
smartquotes = False  # "int4" and --bits must stay as they are typed.

autodoc_member_order = "bysource"
autodoc_preserve_defaults = True
autodoc_typehints = "none"  # Spelled out, one `ArrayLike` takes two lines.
napoleon_use_ivar = True
