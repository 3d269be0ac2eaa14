"""The commands: `check`, `report`, `compile` and `bench`."""
