"""How an option gets its role."""

import pytest
from pydantic import Field

from pipetune.options.fields import Layout, Recipe, Section, leaves


@pytest.mark.parametrize("declaration", [1, Field(1, description="Help.")])
def test_an_option_cannot_be_declared_without_a_role(declaration):
    with pytest.raises(TypeError, match="size has no role"):

        class Careless(Section):
            size: int = declaration


def test_a_section_passes_on_what_its_options_do_not_state():
    class Inner(Section):
        plain: int = Recipe(1, "Help.")
        special: int = Layout(1, "Help.", tasks=["classification"])

    class Outer(Section):
        inner: Inner = Recipe(Inner, "", tasks=["ranking"], needs=["do_test"])

    assert [(leaf.name, leaf.role.kind, leaf.role.tasks, leaf.role.needs) for leaf in leaves(Outer)] == [
        ("inner.plain", "recipe", ["ranking"], ["do_test"]),
        ("inner.special", "layout", ["classification"], ["do_test"]),
    ]
