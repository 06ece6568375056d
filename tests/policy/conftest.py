from tests.dispatch.fixtures import install, toys, variables, warned, write  # noqa: F401
