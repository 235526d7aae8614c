"""The API-neutral core: it checks and runs a `GenerationRequest`, and yields `ChoiceDelta`s."""
