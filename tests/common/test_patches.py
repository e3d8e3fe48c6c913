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
