from tests.collectives.conftest import tune  # noqa: F401
