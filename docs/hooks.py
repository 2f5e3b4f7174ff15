"""Formulas become MathML when the site is built, so a page needs no script from elsewhere."""

import html
import re

from latex2mathml.converter import convert


def on_page_content(content, **_):
    def formula(match):
        return convert(html.unescape(match[2]), display="block" if match[1] == "div" else "inline")

    return re.sub(
        r'<(span|div) class="arithmatex">\\[(\[](.*?)\\[)\]]</\1>', formula, content, flags=re.S
    )
