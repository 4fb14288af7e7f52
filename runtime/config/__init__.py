"""Loads configs and manifests. Without a config, neither pydantic nor yaml is imported."""

from seamkit.config.load import ConfigSource, load_config, load_manifest, parse_config
from seamkit.config.model import Config, PluginEntry

__all__ = ["Config", "ConfigSource", "PluginEntry", "load_config", "load_manifest", "parse_config"]
