"""What our HTML pages share. Each is one file, with no script and nothing to fetch."""

import re

from jinja2 import ChoiceLoader, Environment, PackageLoader, StrictUndefined

# Controls, which a browser drops, and the marks that reorder text, which could disguise a diff.
_UNSEEN = re.compile(r"[\x00-\x08\x0b-\x1f\x7f-\x9f\u202a-\u202e\u2066-\u2069]")


def page_environment(package: str) -> Environment:
    """For the templates in `package`, which include `head.html.jinja` for the common style."""
    environment = Environment(
        loader=ChoiceLoader([PackageLoader(each, "") for each in (package, "onnxmill.system")]),
        autoescape=True,
        undefined=StrictUndefined,
        trim_blocks=True,
        lstrip_blocks=True,
        finalize=_visible,
        extensions=["jinja2.ext.do"],
    )
    environment.filters["commas"] = "{:,}".format
    return environment


def _visible(value: object) -> object:
    # Markup, which macros return, is a subclass and has been through here already.
    if type(value) is str:
        return _UNSEEN.sub(lambda found: ascii(found[0])[1:-1], value)
    return value
