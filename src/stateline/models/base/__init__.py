"""What the models' files share: common parts, the registry and sharding."""
