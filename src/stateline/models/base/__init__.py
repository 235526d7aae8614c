"""What the models' files share: reading configs, common parts, the registry and sharding."""
