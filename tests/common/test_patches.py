import itertools
from types import SimpleNamespace

import pytest

from polars_spmd.common.patches import Patch


def test_the_last_to_leave_restores_what_the_first_found():
    owner = SimpleNamespace(value="at import")
    patch = Patch(owner, "value", "replaced")
    owner.value = "later"
    with patch:
        with pytest.raises(KeyError), patch:
            raise KeyError
        assert (owner.value, patch.original) == ("replaced", "later")
    assert owner.value == "later"


@pytest.mark.parametrize("order", list(itertools.permutations(range(3))))
def test_patches_of_one_attribute_are_left_in_any_order(order):
    owner = SimpleNamespace(names=set)

    def adding(name):
        patch = Patch(owner, "names", lambda: {name, *patch.original()})
        patch.__enter__()
        return patch

    patches = {name: adding(name) for name in range(3)}
    for name in order:
        patches.pop(name).__exit__()
        assert owner.names() == patches.keys()
    assert owner.names is set
