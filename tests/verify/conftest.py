from tests.cli.conftest import stateline  # noqa: F401
