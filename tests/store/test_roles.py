"""The table of checkpoint roles."""

from typing import get_args

from qmlx_plugins.types import Role
from qmlx_plugins.types.roles import ROLE_PROPERTIES, get_role_properties


def test_every_role_has_a_row_in_order_of_precedence():
    assert tuple(ROLE_PROPERTIES) == get_args(Role)


def test_a_second_demotion_changes_nothing():
    for properties in ROLE_PROPERTIES.values():
        if role := properties.demoted_role:
            assert get_role_properties(role).demoted_role == role


def test_a_role_from_a_later_release_gets_the_default_properties():
    properties = get_role_properties("unknown")
    assert properties.is_prunable
    assert not properties.is_shared
