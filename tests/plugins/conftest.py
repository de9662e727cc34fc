from tests.plugin_fixtures import plugin_directory

__all__ = ["plugin_directory"]
